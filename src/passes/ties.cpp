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

/// Whether the value is put together from elements of pieces, as a lookup along its table is.
bool is_pieced_together(const Cuts& cuts, ValueId id) {
  return cuts.cut(cuts.graph().value(id).node) && !cuts.split(id) &&
         relation_of(cuts.graph(), id) == Relation::Follows;
}

/// The split choices that are read both by way of a gathered value and in another way.
std::vector<ValueId> find_shared_choices(const Cuts& cuts) {
  // A larger one says more than what is gathered, as the mask behind `any` does.
  constexpr int64_t kMostTimesGathered = 8;
  const Graph& graph = cuts.graph();
  std::vector<ValueId> gathered;
  std::vector<int32_t> readers(graph.value_count());
  int64_t most_bytes = 0;
  for (const NodeId id : graph.nodes()) {
    graph.for_inputs(id, [&](size_t index, ValueId value) {
      readers[graph.buffer(value)] += graph.node(id).is_view() ? 0 : 1;
      if (graph.type(value).is_discrete && cuts.split(value) && !cuts.takes_piece(id, index)) {
        gathered.push_back(value);
        most_bytes = std::max(most_bytes, kMostTimesGathered * graph.bytes(value));
      }
    });
  }
  std::vector<ValueId> choices = find_choices(graph, gathered);
  std::erase_if(choices, [&](ValueId id) {
    return !cuts.split(id) || readers[id] < 2 || graph.bytes(id) > most_bytes;
  });
  return choices;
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
      forks[result] = relation == Relation::Selects ||
                      (relation == Relation::Follows && sees_fork) ||
                      is_pieced_together(cuts, result);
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
      sight.way = cuts_.split(id) || is_pieced_together(cuts_, id) ? id : sight.way;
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
  return std::ranges::any_of(graph.roots, is_suspect) || !find_shared_choices(cuts).empty() ||
         std::ranges::any_of(graph.nodes(), [&](NodeId id) {
           return std::ranges::any_of(graph.operands(id), is_suspect);
         });
}

std::vector<ValueId> find_choices(const Graph& graph, std::span<const ValueId> values) {
  std::vector<ValueId> choices;
  graph.walk(values, [&](ValueId id) {
    if (!graph.type(id).is_discrete || graph.value(id).is_known) {
      return false;
    }
    bool is_choice = false;
    graph.for_inputs(graph.value(id).node,
                     [&](size_t, ValueId input) { is_choice |= !graph.type(input).is_discrete; });
    if (is_choice && graph.buffer(id) == id) {
      choices.push_back(id);
    }
    return true;
  });
  std::ranges::sort(choices);
  return choices;
}

bool protect_ties(Cuts& cuts) {
  const std::vector<ValueId> choices = find_shared_choices(cuts);
  std::set<ValueId> pinned(choices.begin(), choices.end());
  cuts.pin(choices);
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
