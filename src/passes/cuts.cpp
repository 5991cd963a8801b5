#include "passes/cuts.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/verify.h"
#include "passes/locals.h"
#include "passes/lookups.h"

namespace wholebatch::passes {
namespace {

/// An opaque value binds its producer and its readers to the cut that following the axis gave.
bool touches_opaque(const Graph& graph, NodeId id) {
  const auto is_opaque = [&](ValueId value) { return graph.type(value).opaque; };
  return std::ranges::any_of(graph.results(id), is_opaque) ||
         std::ranges::any_of(graph.operands(id), is_opaque);
}

}  // namespace

Cuts::Cuts(const Graph& graph)
    : graph_(&graph),
      nodes_(graph.node_count()),
      copies_weights_(find_weight_copies(graph)),
      is_pinned_(graph.value_count()),
      is_tied_(graph.value_count()) {}

Layout Cuts::split(ValueId id) const {
  const Value& value = graph_->value(id);
  return graph_->producer(id).rule.result_layout(value.result, cut(value.node));
}

bool Cuts::takes_piece(NodeId id, size_t operand) const {
  const ValueId value = graph_->operands(id)[operand];
  const Layout layout = split(value);
  return layout && !is_pinned_[value] &&
         layout == graph_->node(id).signature->rule.operand_layout(operand, cut(id));
}

void Cuts::follow_marks(bool slides, bool is_batch) {
  slides_ = slides;
  const Tracker tracker(*graph_, graph_->marks(), slides);
  for (const NodeId id : graph_->nodes()) {
    // A node that would be better expanded, and was not, runs whole.
    const Choice& choice = tracker.choice(id);
    nodes_[id] = {.cut = choice.expands ? Cut{} : choice.cut,
                  .lacks_rule = choice.lacks_rule || choice.expands};
  }
  propagate_through_lookups();
  for (State& node : nodes_) {
    node.is_batch = is_batch && node.cut;
  }
}

void Cuts::add_axis(std::span<const ValueId> values, Layout layout) {
  slides_ = true;
  for (State& node : nodes_) {
    node.is_settled = static_cast<bool>(node.cut);
    node.lacks_rule = false;
  }
  for (const ValueId id : values) {
    const Value& value = graph_->value(id);
    const Cut cut = graph_->producer(id).rule.cut_for_result(value.result, layout);
    if (may_take(value.node, cut)) {
      nodes_[value.node].cut = cut;
    }
  }
  propagate();
}

bool Cuts::may_take(NodeId id, Cut cut) const {
  const Node& node = graph_->node(id);
  if (node.signature->rule.side(cut) == Factor::Side::Table
          ? !find_lookup(*graph_, id).value().suits_table()
          : nodes_[id].awaits_table) {
    return false;
  }
  return cut && !nodes_[id].cut && !nodes_[id].lacks_rule && !node.signature->results.empty() &&
         (slides_ || !node.signature->rule.slides(cut)) && !touches_opaque(*graph_, id);
}

void Cuts::propagate() {
  push_forward();
  while (pull_backward()) {
    push_forward();
  }
}

// See Note [Lookups]. A table that is made of zeros does not show where it has the axis. So a
// lookup that would put few entries into one waits for its readers to ask for pieces.
void Cuts::propagate_through_lookups() {
  const TurnedLookups turned = turn_lookups(*this);
  for (const auto& [id, cut] : turned.taking) {
    nodes_[id].cut = cut;
  }
  std::vector<Cut> before;
  before.reserve(turned.putting.size());
  for (const NodeId id : turned.putting) {
    before.push_back(std::exchange(nodes_[id], {.awaits_table = true}).cut);
  }
  propagate();
  for (size_t i = 0; const NodeId id : turned.putting) {
    nodes_[id] = {.cut = cut(id) ? cut(id) : before[i]};
    ++i;
  }
  if (!turned.putting.empty()) {
    propagate();
  }
}

// Masks, factories and expanded gradients have no operand with the axis. They are made a
// micro-batch at a time because their readers want them so. Returns whether any node changed.
bool Cuts::pull_backward() {
  bool changed = false;
  std::vector<Layout> wanted(graph_->value_count());
  for (const NodeId id : std::views::reverse(graph_->nodes())) {
    const Node& node = graph_->node(id);
    if (node.kind != Node::Kind::Call || nodes_[id].is_settled) {
      continue;
    }
    const Rule& rule = node.signature->rule;
    Cut cut = nodes_[id].cut;
    for (const ValueId result : graph_->results(id)) {
      if (cut || !wanted[result]) {
        continue;
      }
      if (const Cut offered = rule.cut_for_result(result - node.first_result, wanted[result]);
          may_take(id, offered)) {
        cut = offered;
        nodes_[id].cut = node.is_view() ? Cut{} : cut;
        changed |= !node.is_view();
      }
    }
    graph_->for_inputs(id, [&](size_t index, ValueId value) {
      wanted[value] = wanted[value] ? wanted[value] : rule.operand_layout(index, cut);
    });
  }
  return changed;
}

// Lets the other readers of a value follow it once it has been split.
void Cuts::push_forward() {
  for (const NodeId id : graph_->nodes()) {
    const Node& node = graph_->node(id);
    State& state = nodes_[id];
    if (state.is_settled || (state.cut && !node.is_view())) {
      continue;
    }
    state.cut = {};
    graph_->for_inputs(id, [&](size_t index, ValueId value) {
      const Cut cut = nodes_[graph_->value(value).node].is_settled
                          ? Cut{}
                          : node.signature->rule.cut_for_operand(index, split(value));
      if (node.is_view() || may_take(id, cut)) {
        state.cut = cut;
      }
    });
  }
}

void Cuts::note_uses(NodeId id, std::vector<Use>& uses) const {
  graph_->for_inputs(id, [&](size_t index, ValueId value) {
    (takes_piece(id, index) ? uses[value].piece : uses[value].whole) = true;
  });
}

// Keys are gathered before they are repeated for grouped queries, and once for all their views.
void Cuts::gather_early(bool computing) {
  std::vector<Use> uses(graph_->value_count());
  for (const NodeId id : std::views::reverse(graph_->nodes())) {
    const Node& node = graph_->node(id);
    const ValueId result = node.first_result;
    if (cut(id) && graph_->results(id).size() == 1 && split(result) && !uses[result].piece &&
        !touches_opaque(*graph_, id)) {
      int64_t bytes = 0;
      bool has_inputs = false;
      graph_->for_inputs(id, [&](size_t, ValueId value) {
        has_inputs = true;
        const int64_t least = std::min(graph_->bytes(value), graph_->bytes(graph_->buffer(value)));
        bytes += split(value) ? least : 0;
      });
      const bool repeats = node.signature->flops == 0 && 0 < bytes && bytes < graph_->bytes(result);
      if (node.is_view() ? bytes <= graph_->bytes(result)
                         : (!has_inputs && uses[result].whole) || (computing && repeats)) {
        nodes_[id].cut = {};
      }
    }
    note_uses(id, uses);
  }
}

void Cuts::pin(std::span<const ValueId> values) {
  std::ranges::for_each(values, [&](ValueId id) { is_pinned_[id] = true; });
  for (const NodeId id : graph_->nodes()) {
    if (graph_->node(id).is_view() && !takes_piece(id, 0)) {
      nodes_[id].cut = {};
    }
  }
}

int64_t Cuts::whole_bytes() const {
  std::vector<Use> uses(graph_->value_count());
  std::ranges::for_each(graph_->roots, [&](ValueId root) { uses[root].whole = true; });
  int64_t total = 0;
  for (const NodeId id : std::views::reverse(graph_->nodes())) {
    const Node& node = graph_->node(id);
    note_uses(id, uses);
    for (const ValueId result : graph_->results(id)) {
      const Layout layout = split(result);
      const bool has_memory = node.kind == Node::Kind::Call && !node.is_view() &&
                              node.signature->patch_bytes == 0 && !copies_weights(id);
      total += has_memory ? graph_->bytes(result) / (layout ? layout.rows : 1) : 0;
      total += layout && uses[result].whole ? graph_->bytes(result) : 0;
    }
  }
  return total;
}

bool Cuts::respects_opaque() const {
  bool respects = true;
  for (const NodeId id : graph_->nodes()) {
    graph_->for_inputs(id, [&](size_t index, ValueId value) {
      const bool is_whole = !split(value) && !cut(graph_->value(value).node) &&
                            !graph_->node(id).signature->rule.operand_layout(index, cut(id));
      respects &= !graph_->type(value).opaque || is_whole || takes_piece(id, index);
    });
  }
  return respects;
}

std::string to_string(const Cuts& cuts, const Lines& lines) {
  const Graph& graph = cuts.graph();
  return to_string(graph, lines, [&](NodeId id) {
    std::string text = cuts.cut(id) ? "cut" : "";
    for (const ValueId result : graph.results(id)) {
      if (cuts.cut(id)) {
        text += " " + (cuts.split(result) ? to_string(cuts.split(result)) : "partial");
      }
    }
    graph.for_inputs(id, [&](size_t index, ValueId value) {
      if (cuts.split(value) && !cuts.takes_piece(id, index)) {
        text += (text.empty() ? "gathers %" : ", gathers %") + std::to_string(value);
      }
    });
    return text;
  });
}

void verify(const Cuts& cuts) {
  const Graph& graph = cuts.graph();
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph.node(id);
    const Cut cut = cuts.cut(id);
    if (!cut) {
      continue;
    }
    const auto& factors = node.signature->rule.factors;
    if (node.kind != Node::Kind::Call || cut.dim >= std::ssize(factors) ||
        factors[cut.dim].size % (cut.rows * cut.inner) != 0) {
      reject(graph, id, "is cut along no factor of its rule");
    }
    if (node.is_view() && !cuts.takes_piece(id, 0)) {
      reject(graph, id, "is a view that is not split as its base is");
    }
  }
}

}  // namespace wholebatch::passes
