#include "passes/track.h"

#include <algorithm>
#include <limits>

#include "passes/lookups.h"

namespace wholebatch::passes {

// NOLINTBEGIN(misc-no-recursion): as deep as expansions have expansions

Tracker::Tracker(const Graph& graph, const Marks& marks, bool slides)
    : graph_(&graph), marks_(&marks), slides_(slides) {
  catch_up();
}

Tracker::Tracker(const Graph& graph, std::deque<Track> leaves, bool slides)
    : graph_(&graph),
      marks_(&graph.marks()),
      slides_(slides),
      tracks_(std::move(leaves)),
      choices_(tracks_.size()) {
  catch_up();
}

void Tracker::catch_up() {
  while (std::ssize(choices_) < graph_->node_count()) {
    add(static_cast<NodeId>(choices_.size()));
  }
}

void Tracker::add(NodeId id) {
  const Node& node = graph_->node(id);
  const auto results = graph_->results(id);
  Choice choice;
  if (node.kind != Node::Kind::Call) {
    tracks_.emplace_back();
  } else if (!results.empty()) {  // A check runs whole, which costs only its small operand.
    choice = choose(id);
    if (const auto cut = follow_expansion(id, choice)) {
      choice = {.cut = *cut, .expands = true};
    }
    for (size_t result = 0; result < results.size() && !choice.expands; ++result) {
      tracks_.push_back(
          {follow(id, choice, result),
           static_cast<bool>(node.signature->rule.result_layout(result, choice.cut))});
    }
  }
  for (const ValueId result : results) {
    if (const auto found = marks_->find(result); found != marks_->end()) {
      tracks_[result] = {found->second};
      choice.cut = results.size() == 1 ? Cut{} : choice.cut;
    }
  }
  choices_.push_back(choice);
}

// See Note [Expansions].
std::optional<Cut> Tracker::follow_expansion(NodeId id, const Choice& plain) {
  const Graph* expansion = graph_->node(id).signature->expansion.get();
  const int64_t gathered = expansion != nullptr ? gathered_bytes(id, plain.cut) : 0;
  if (expansion == nullptr || (!plain.lacks_rule && gathered == 0)) {
    return std::nullopt;
  }
  std::deque<Track> leaves;
  for (const ValueId operand : graph_->operands(id)) {
    leaves.push_back(tracks_[operand]);
  }
  const Tracker parts(*expansion, std::move(leaves), slides_);
  int64_t gathered_by_parts = 0;
  Cut cut;
  for (const NodeId part : expansion->nodes()) {
    const Choice& choice = parts.choice(part);
    if (choice.lacks_rule) {
      return std::nullopt;
    }
    cut = cut ? cut : choice.cut;
    gathered_by_parts += choice.expands ? 0 : parts.gathered_bytes(part, choice.cut);
  }
  if (!plain.lacks_rule && gathered_by_parts >= gathered) {
    return std::nullopt;
  }
  for (const ValueId root : expansion->roots) {
    tracks_.push_back(parts.track(root));
  }
  return cut;
}

// NOLINTEND(misc-no-recursion)

Cut Tracker::cut_for_operand(NodeId id, size_t operand, Layout layout) const {
  const Rule& rule = graph_->node(id).signature->rule;
  const Cut cut = rule.cut_for_operand(operand, layout);
  return slides_ || !rule.slides(cut) ? cut : Cut{};
}

int64_t Tracker::gathered_bytes(NodeId id, Cut cut) const {
  int64_t bytes = 0;
  graph_->for_inputs(id, [&](size_t index, ValueId value) {
    const Layout split = tracks_[value].split();
    if (split && split != graph_->node(id).signature->rule.operand_layout(index, cut)) {
      bytes += graph_->bytes(value);
    }
  });
  return bytes;
}

// Where the axis meets itself, the cut is the one that leaves the fewest bytes to be gathered.
Choice Tracker::choose(NodeId id) const {
  const Node& node = graph_->node(id);
  const auto operands = graph_->operands(id);
  Choice choice;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (size_t i = 0; i < operands.size(); ++i) {
    const Track& track = tracks_[operands[i]];
    if (graph_->type(operands[i]).opaque) {
      return {cut_for_operand(id, i, track.split())};
    }
    bool followed = !track.mark[0] || node.signature->operands[i].shape_only;
    for (const Layout layout : track.mark) {
      const Cut cut = cut_for_operand(id, i, layout);
      if (cut && node.signature->rule.side(cut) != Factor::Side::Table) {
        followed = true;
        if (const int64_t bytes = gathered_bytes(id, cut); bytes < least) {
          least = bytes;
          choice.cut = cut;
        }
      }
    }
    choice.lacks_rule |= !followed;
  }
  if (node.is_view()) {
    // A view does no work of its own, so it is split just as its base is.
    choice.cut = cut_for_operand(id, 0, tracks_[operands[0]].split());
  }
  return choice.lacks_rule || !choice.cut ? pass_lookup(id, choice) : choice;
}

// See Note [Lookups].
Choice Tracker::pass_lookup(NodeId id, Choice choice) const {
  const std::optional<Lookup> lookup = find_lookup(*graph_, id);
  if (!lookup) {
    return choice;
  }
  const Layout in_table = tracks_[graph_->operands(id)[0]].mark[0];
  if (!choice.cut && in_table) {
    const Cut along_table = cut_for_operand(id, 0, in_table);
    const Cut along_entries = cut_along_entries(*graph_, id, in_table);
    const bool keeps_axis = along_table && !lookup->takes && lookup->suits_table();
    choice.cut = keeps_axis || !along_entries ? along_table : along_entries;
  }
  // A table without the axis may yet get it from its readers.
  return {.cut = choice.cut,
          .lacks_rule = choice.lacks_rule && !choice.cut && (in_table || lookup->takes)};
}

Mark Tracker::follow(NodeId id, const Choice& choice, size_t result) const {
  const Signature& signature = *graph_->node(id).signature;
  Mark mark{signature.rule.result_layout(result, choice.cut), Layout{}};
  const auto note = [&](Layout layout) {
    if (layout && layout != mark[0] && !mark[1]) {
      mark[mark[0] ? 1 : 0] = layout;
    }
  };
  const auto operands = graph_->operands(id);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (const Layout layout : tracks_[operands[i]].mark) {
      note(signature.rule.result_layout(result, cut_for_operand(id, i, layout)));
    }
  }
  for (size_t i = 0; i < operands.size() && choice.lacks_rule && !choice.cut && !mark[0]; ++i) {
    note(guess_layout(graph_->type(operands[i]).geometry.sizes, tracks_[operands[i]].mark[0],
                      signature.results[result].geometry.sizes));
  }
  if (!mark[0] && signature.rule.side(choice.cut) == Factor::Side::Entries) {
    return tracks_[operands[0]].mark;  // The table, with more in it.
  }
  return mark;
}

int64_t Tracker::own_bytes() const {
  return static_cast<int64_t>(tracks_.size() * sizeof(Track) + choices_.size() * sizeof(Choice));
}

int64_t most_rows(const Graph& graph) {
  const Tracker tracker(graph, graph.marks());
  int64_t rows = 0;
  for (const NodeId id : graph.nodes()) {
    rows = std::max<int64_t>(rows, tracker.choice(id).cut.rows);
  }
  return rows;
}

Layout guess_layout(const Shape& operand, Layout layout, const Shape& result) {
  if (!layout || layout.dim >= std::ssize(result)) {
    return {};
  }
  const int64_t size = result[layout.dim];
  if (size == operand[layout.dim]) {
    return layout;
  }
  // Rows were taken or added, as by a slice: what is left is an axis of its own.
  Shape resized = operand;
  resized[layout.dim] = size;
  if (resized == result && size > 1 && size <= std::numeric_limits<int32_t>::max()) {
    return {layout.dim, static_cast<int32_t>(size), 1};
  }
  return {};
}

}  // namespace wholebatch::passes
