#include "passes/extract.h"

#include <algorithm>
#include <map>

namespace wholebatch::passes {
namespace {

class Extractor {
 public:
  Extractor(const Graph& graph, const Tracker& tracker) : graph_(graph), tracker_(tracker) {
    extract_.new_values.assign(graph.value_count(), kNone);
  }

  Extract run(std::span<const ValueId> roots, std::span<const NodeId> effects) && {
    std::vector<ValueId> starts(roots.begin(), roots.end());
    std::vector<NodeId> calls(effects.begin(), effects.end());
    for (const NodeId effect : effects) {
      graph_.for_inputs(effect, [&](size_t, ValueId id) { starts.push_back(id); });
    }
    std::vector<ValueId> leaves;
    graph_.walk(starts, [&](ValueId id) {
      const Value& value = graph_.value(id);
      value.is_known ? leaves.push_back(id) : calls.push_back(value.node);
      return true;
    });
    std::ranges::sort(leaves);
    std::ranges::sort(calls);
    calls.erase(std::ranges::unique(calls).begin(), calls.end());

    std::ranges::for_each(leaves, [&](ValueId id) { add_leaf(id); });
    extract_.leaf_count = extract_.graph.node_count();
    std::ranges::for_each(calls, [&](NodeId id) { add_call(id); });
    for (const ValueId root : roots) {
      extract_.graph.roots.push_back(extract_.new_values[root]);
    }
    return std::move(extract_);
  }

 private:
  /// Completes a leaf or a stub.
  void stand_for(ValueId old, ValueId id) {
    extract_.old_nodes.push_back(graph_.value(old).node);
    extract_.old_values.push_back(old);
    extract_.new_values[old] = id;
    if (const Mark& mark = tracker_.track(old).mark; mark[0]) {
      extract_.graph.mark(id, mark);
    }
  }

  void add_leaf(ValueId old) {
    const Value& value = graph_.value(old);
    const ValueId id = extract_.graph.add_leaf(graph_.producer(old), value.result,
                                               graph_.node(value.node).sources);
    extract_.graph.value(id).is_spilled = value.is_spilled;
    extract_.graph.value(id).is_data = value.is_data;
    stand_for(old, id);
  }

  void add_call(NodeId old) {
    const Node& node = graph_.node(old);
    operands_.clear();
    for (const ValueId operand : graph_.operands(old)) {
      if (extract_.new_values[operand] == kNone) {
        stand_for(operand,
                  extract_.graph.add_stub(graph_.producer(operand), graph_.value(operand).result));
      }
      operands_.push_back(extract_.new_values[operand]);
    }
    if (node.is_view()) {
      const auto [entry, is_new] =
          views_.try_emplace({operands_[0], node.signature}, extract_.graph.value_count());
      if (!is_new) {
        extract_.new_values[node.first_result] = entry->second;
        return;
      }
    }
    ValueId id = extract_.graph.value_count();
    extract_.graph.add(*node.signature, operands_, node.sources);
    extract_.old_nodes.push_back(old);
    for (const ValueId result : graph_.results(old)) {
      extract_.old_values.push_back(result);
      if (extract_.new_values[result] == kNone) {  // Or else it is known, and a leaf.
        extract_.new_values[result] = id;
      }
      if (const auto found = graph_.marks().find(result); found != graph_.marks().end()) {
        extract_.graph.mark(id, found->second);
      }
      ++id;
    }
  }

  const Graph& graph_;
  const Tracker& tracker_;
  Extract extract_;
  std::vector<ValueId> operands_;
  std::map<std::pair<ValueId, const Signature*>, ValueId> views_;
};

}  // namespace

Extract extract(const Graph& graph, const Tracker& tracker, std::span<const ValueId> roots,
                std::span<const NodeId> effects) {
  return Extractor(graph, tracker).run(roots, effects);
}

Graph prune(const Graph& graph, const Tracker& tracker) {
  std::vector<NodeId> effects;
  std::ranges::copy_if(graph.nodes(), std::back_inserter(effects),
                       [&](NodeId id) { return graph.results(id).empty(); });
  return extract(graph, tracker, graph.roots, effects).graph;
}

}  // namespace wholebatch::passes
