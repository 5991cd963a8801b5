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

/// The comparisons that may see a value in two ways.
struct Suspects {
  explicit Suspects(const Cuts& cuts);

  std::vector<NodeId> comparisons;
  /// For each value, whether it shows a selection or a value that was gathered.
  std::vector<bool> forks;
};

Suspects::Suspects(const Cuts& cuts) : forks(cuts.graph().value_count()) {
  const Graph& graph = cuts.graph();
  for (const NodeId id : graph.nodes()) {
    bool sees_fork = false;
    graph.for_inputs(id, [&](size_t index, ValueId value) {
      sees_fork |= forks[value] || (cuts.split(value) && !cuts.takes_piece(id, index));
    });
    for (const ValueId result : graph.results(id)) {
      const Relation relation = relation_of(graph, result);
      forks[result] = relation == Relation::Selects || (relation == Relation::Follows && sees_fork);
      if (relation == Relation::Compares && (sees_fork || input_count(graph, id) > 1)) {
        comparisons.push_back(id);
      }
    }
  }
}

/// A value that a comparison sees in two ways.
struct Tie {
  ValueId value = kNone;
  bool across_rows = false;
};

/// Walks back from one comparison, to the latest values that it sees in two ways.
class TieFinder {
 public:
  TieFinder(const Cuts& cuts, const Suspects& suspects, NodeId comparison)
      : cuts_(cuts), graph_(cuts.graph()) {
    graph_.for_inputs(comparison, [&](size_t index, ValueId value) {
      see(comparison, index, value, {.way = kNone - static_cast<ValueId>(index)});
    });
    while (before_ties_ > 0) {
      const auto [id, sight] = *std::prev(open_.end());
      open_.erase(id);
      before_ties_ -= sight.behind_tie ? 0 : 1;
      if (open_.empty() && !sight.in_two_ways && !suspects.forks[id]) {
        break;
      }
      visit(id, sight);
    }
  }

  std::vector<Tie> ties;
  /// The values between the comparison and its ties.
  std::vector<ValueId> path;

 private:
  /// How the comparison sees a value.
  struct Sight {
    /// The nearest value on the way that is a selection, a tie or gathered. If there is none, a
    /// negative number for the comparison's operand.
    ValueId way = kNone;
    bool in_two_ways = false;
    bool across_rows = false;
    bool behind_tie = false;
  };

  void visit(ValueId id, Sight sight) {
    const bool is_tie = sight.in_two_ways && graph_.buffer(id) == id;
    if (is_tie) {
      ties.push_back({id, sight.across_rows});
      path.insert(path.end(), passed_.begin(), passed_.end());
      passed_.clear();
      sight = {.way = id, .across_rows = sight.across_rows, .behind_tie = true};
    }
    if (const Relation relation = relation_of(graph_, id); shows_operands(relation)) {
      passed_.push_back(id);
      sight.way = relation == Relation::Selects ? id : sight.way;
      const NodeId node = graph_.value(id).node;
      graph_.for_inputs(node, [&](size_t index, ValueId value) { see(node, index, value, sight); });
    }
  }

  void see(NodeId reader, size_t index, ValueId id, Sight sight) {
    if (graph_.node(graph_.value(id).node).kind != Node::Kind::Call) {
      return;
    }
    if (!cuts_.takes_piece(reader, index)) {
      sight.across_rows = true;
      sight.way = cuts_.split(id) ? id : sight.way;
    }
    const auto [entry, is_new] = open_.try_emplace(id, sight);
    Sight& seen = entry->second;
    before_ties_ += !sight.behind_tie && (is_new || seen.behind_tie) ? 1 : 0;
    seen.behind_tie &= sight.behind_tie;
    seen.in_two_ways |= sight.in_two_ways || (seen.way != sight.way && !seen.behind_tie);
    seen.across_rows |= sight.across_rows;
  }

  const Cuts& cuts_;
  const Graph& graph_;
  std::map<ValueId, Sight> open_;
  /// How many open values are seen other than through a tie.
  int before_ties_ = 0;
  std::vector<ValueId> passed_;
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
  std::set<ValueId> pinned;
  // A selection that is pinned comes from another sweep, so what it selects from is pinned next.
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    const Suspects suspects(cuts);
    for (const NodeId id : suspects.comparisons) {
      const TieFinder found(cuts, suspects, id);
      bool lies_within_rows = false;
      for (const Tie tie : found.ties) {
        if (cuts.split(tie.value)) {
          has_grown |= tie.across_rows && pinned.insert(tie.value).second;
          lies_within_rows |= !tie.across_rows;
        }
      }
      if (lies_within_rows) {
        std::ranges::for_each(found.path, [&](ValueId value) { cuts.forbid_storing(value); });
      }
    }
    cuts.pin(std::vector(pinned.begin(), pinned.end()));
  }
  return !pinned.empty();
}

std::vector<bool> find_ties(const Graph& graph) {
  const Cuts none(graph);
  std::vector<bool> is_tie(graph.value_count());
  const Suspects suspects(none);
  for (const NodeId id : suspects.comparisons) {
    const TieFinder found(none, suspects, id);
    std::ranges::for_each(found.ties, [&](Tie tie) { is_tie[tie.value] = true; });
  }
  return is_tie;
}

std::vector<bool> find_compared(const Graph& graph, Comparisons counted) {
  std::vector<bool> is_outsider(graph.value_count());
  const auto has_outsider = [&](NodeId id) {
    bool has = false;
    graph.for_inputs(id, [&](size_t, ValueId value) { has |= is_outsider[value]; });
    return has;
  };
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    const NodeId node = graph.value(id).node;
    const int inputs = input_count(graph, node);
    is_outsider[id] = graph.node(node).kind == Node::Kind::Call
                          ? inputs == 0 || (inputs == 1 && shows_operands(relation_of(graph, id)) &&
                                            has_outsider(node))
                          : graph.producer(id).kind == Signature::Kind::Input;
  }
  std::vector<bool> compared(graph.value_count());
  for (ValueId id = graph.value_count(); id-- > 0;) {
    const Relation relation = relation_of(graph, id);
    const NodeId node = graph.value(id).node;
    const int inputs = input_count(graph, node);
    const bool counts =
        relation == Relation::Compares
            ? counted != Comparisons::WithOutsiders || inputs == 1 || has_outsider(node)
            : counted == Comparisons::AllAndPairings && relation == Relation::Follows && inputs > 1;
    if (counts || (compared[id] && shows_operands(relation))) {
      graph.for_inputs(node, [&](size_t, ValueId value) { compared[value] = true; });
    }
  }
  return compared;
}

std::vector<ValueId> selected_from(const Graph& graph, ValueId id, bool is_picked_from) {
  // What is compared lies close behind the selection, as `abs(x)` and `x` do for a norm.
  constexpr int kReach = 4;
  std::vector<ValueId> found;
  // Each value, with how many more operators to follow. Zero until a selection has been passed.
  std::set<std::pair<ValueId, int>> open{{id, is_picked_from ? kReach : 0}};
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
