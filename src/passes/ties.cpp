#include "passes/ties.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace wholebatch::passes {
namespace {

using Relation = Signature::Relation;

Relation relation_of(const Graph& graph, ValueId id) {
  const Node& node = graph.node(graph.value(id).node);
  if (node.kind != Node::Kind::Call) {
    return Relation::Mixes;
  }
  return node.is_view() ? Relation::Follows : graph.type(id).relation;
}

bool shows_operands(Relation relation) {
  return relation == Relation::Follows || relation == Relation::Selects;
}

int input_count(const Graph& graph, NodeId id) {
  int count = 0;
  graph.for_inputs(id, [&](size_t, ValueId) { ++count; });
  return count;
}

/// For each value, whether it shows the elements of one that a selection sees. No tie lies behind
/// any other.
std::vector<bool> find_leads(const Graph& graph) {
  std::vector<bool> leads(graph.value_count());
  const auto for_shown = [&](ValueId id, auto act) {
    if (shows_operands(relation_of(graph, id))) {
      graph.for_inputs(graph.value(id).node, [&](size_t, ValueId operand) { act(operand); });
    }
  };
  for (ValueId id = graph.value_count(); id-- > 0;) {
    const bool is_seen = leads[id] || relation_of(graph, id) == Relation::Selects;
    for_shown(id, [&](ValueId operand) { leads[operand] = leads[operand] || is_seen; });
  }
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    for_shown(id, [&](ValueId operand) { leads[id] = leads[id] || leads[operand]; });
  }
  return leads;
}

/// Walks back from one comparison, to the latest values that it sees in both ways.
class TieFinder {
 public:
  TieFinder(Cuts& cuts, const std::vector<bool>& leads_to_tie, std::vector<ValueId>& pinned)
      : cuts_(cuts), graph_(cuts.graph()), leads_to_tie_(leads_to_tie), pinned_(pinned) {}

  void run(NodeId comparison) && {
    pass_on(comparison, {.directly = true});
    while (direct_ > 0) {
      const auto [id, sight] = *std::prev(open_.end());
      open_.erase(id);
      direct_ -= sight.directly ? 1 : 0;
      if (sight.directly && sight.selected && graph_.buffer(id) == id) {
        protect(id, sight);
      } else if (const Relation relation = relation_of(graph_, id); shows_operands(relation)) {
        path_.push_back(id);
        const bool selects = relation == Relation::Selects;
        pass_on(graph_.value(id).node,
                {sight.directly && !selects, sight.selected || selects, sight.across_rows});
      }
    }
  }

 private:
  /// How the comparison sees a value.
  struct Sight {
    bool directly = false;
    bool selected = false;
    bool across_rows = false;
  };

  void pass_on(NodeId id, Sight sight) {
    graph_.for_inputs(id, [&](size_t index, ValueId value) {
      if (!leads_to_tie_[value]) {
        return;
      }
      Sight& seen = open_[value];
      direct_ += sight.directly && !std::exchange(seen.directly, true) ? 1 : 0;
      seen.selected |= sight.selected;
      seen.across_rows |= sight.across_rows || !cuts_.takes_piece(id, index);
    });
  }

  void protect(ValueId id, Sight sight) {
    if (cuts_.split(id) && sight.across_rows) {
      pinned_.push_back(id);
    } else if (cuts_.split(id)) {
      std::ranges::for_each(path_, [&](ValueId value) { cuts_.forbid_storing(value); });
    }
  }

  Cuts& cuts_;
  const Graph& graph_;
  const std::vector<bool>& leads_to_tie_;
  std::vector<ValueId>& pinned_;
  std::map<ValueId, Sight> open_;
  /// How many open values are seen directly.
  int direct_ = 0;
  std::vector<ValueId> path_;
};

}  // namespace

bool may_have_ties(const Cuts& cuts) {
  const Graph& graph = cuts.graph();
  const auto is_suspect = [&](ValueId id) {
    const NodeId node = graph.value(id).node;
    const Relation relation = relation_of(graph, id);
    return (relation == Relation::Selects ||
            (relation == Relation::Compares && input_count(graph, node) > 1)) &&
           std::ranges::any_of(graph.operands(node), [&](ValueId operand) {
             return cuts.split(operand) || cuts.split(graph.buffer(operand));
           });
  };
  return std::ranges::any_of(graph.roots, is_suspect) ||
         std::ranges::any_of(graph.nodes(), [&](NodeId id) {
           return std::ranges::any_of(graph.operands(id), is_suspect);
         });
}

bool protect_ties(Cuts& cuts) {
  const Graph& graph = cuts.graph();
  std::vector<ValueId> pinned;
  const std::vector<bool> leads_to_tie = find_leads(graph);
  std::vector<bool> shows_selection(graph.value_count());
  for (const NodeId id : graph.nodes()) {
    bool sees_selection = false;
    graph.for_inputs(id, [&](size_t, ValueId value) { sees_selection |= shows_selection[value]; });
    for (const ValueId result : graph.results(id)) {
      const Relation relation = relation_of(graph, result);
      shows_selection[result] =
          relation == Relation::Selects || (relation == Relation::Follows && sees_selection);
      if (relation == Relation::Compares && sees_selection) {
        TieFinder(cuts, leads_to_tie, pinned).run(id);
      }
    }
  }
  cuts.pin(pinned);
  return !pinned.empty();
}

std::vector<bool> find_compared(const Graph& graph, bool with_outsiders_only) {
  std::vector<bool> is_outsider(graph.value_count());
  const auto has_outsider = [&](NodeId id) {
    bool has = false;
    graph.for_inputs(id, [&](size_t, ValueId value) { has |= is_outsider[value]; });
    return has;
  };
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    const NodeId node = graph.value(id).node;
    const int inputs = input_count(graph, node);
    is_outsider[id] =
        graph.node(node).kind == Node::Kind::Call
            ? inputs == 0 ||
                  (inputs == 1 && relation_of(graph, id) == Relation::Follows && has_outsider(node))
            : graph.producer(id).kind == Signature::Kind::Input;
  }
  std::vector<bool> compared(graph.value_count());
  for (ValueId id = graph.value_count(); id-- > 0;) {
    const Relation relation = relation_of(graph, id);
    const NodeId node = graph.value(id).node;
    const bool counts =
        relation == Relation::Compares &&
        (!with_outsiders_only || input_count(graph, node) == 1 || has_outsider(node));
    if (counts || (compared[id] && shows_operands(relation))) {
      graph.for_inputs(node, [&](size_t, ValueId value) { compared[value] = true; });
    }
  }
  return compared;
}

std::vector<ValueId> selected_from(const Graph& graph, ValueId id) {
  // What is compared lies close behind the selection, as `abs(x)` and `x` do for a norm.
  constexpr int kReach = 4;
  std::vector<ValueId> found;
  // Each value, with how many more operators to follow. Zero until a selection has been passed.
  std::set<std::pair<ValueId, int>> open{{id, 0}};
  while (!open.empty()) {
    const auto [value, reach] = open.extract(std::prev(open.end())).value();
    const NodeId node = graph.value(value).node;
    const Relation relation = relation_of(graph, value);
    const bool joins_several = relation == Relation::Follows && input_count(graph, node) > 1;
    if (graph.value(value).is_known && (reach > 0 || (joins_several && value != id))) {
      continue;
    }
    if (reach > 0 && (found.empty() || found.back() != value)) {
      found.push_back(value);
    }
    if (relation == Relation::Selects || (relation == Relation::Follows && reach != 1)) {
      const int next = relation == Relation::Selects ? kReach : std::max(reach - 1, 0);
      graph.for_inputs(node, [&](size_t, ValueId operand) { open.emplace(operand, next); });
    }
  }
  return found;
}

}  // namespace wholebatch::passes
