#include "passes/rewrite.h"

#include <algorithm>

#include "passes/extract.h"

namespace wholebatch::passes {
namespace {

/// Builds a graph from another, node by node.
class Rewriter {
 public:
  explicit Rewriter(const Graph& old) : old_(old), values_(old.value_count()) {}

  void copy(NodeId id) {
    const Node& node = old_.node(id);
    if (node.kind == Node::Kind::Call) {
      replace(id, *node.signature, old_.operands(id), node.sources);
      return;
    }
    const Value& value = old_.value(node.first_result);
    const ValueId copy = node.kind == Node::Kind::Leaf
                             ? graph_.add_leaf(*node.signature, value.result, node.sources)
                             : graph_.add_stub(*node.signature, value.result);
    graph_.value(copy).is_spilled = value.is_spilled;
    graph_.value(copy).is_data = value.is_data;
    values_[node.first_result] = copy;
  }

  /// `operands` are values of the old graph.
  void replace(NodeId id, const Signature& signature, std::span<const ValueId> operands,
               Sources sources) {
    ValueId next = graph_.value_count();
    graph_.add(signature, translated(operands, values_), sources);
    for (const ValueId result : old_.results(id)) {
      values_[result] = next++;
    }
  }

  void inline_expansion(NodeId id) {
    const Node& node = old_.node(id);
    const Graph& parts = *node.signature->expansion;
    std::vector<ValueId> inner = translated(old_.operands(id), values_);
    for (auto part = static_cast<NodeId>(inner.size()); part < parts.node_count(); ++part) {
      const NodeId added = graph_.add(*parts.node(part).signature,
                                      translated(parts.operands(part), inner), node.sources);
      std::ranges::copy(graph_.results(added), std::back_inserter(inner));
    }
    std::ranges::copy(translated(parts.roots, inner), values_.begin() + node.first_result);
  }

  Graph finish(const Marks& marks) && {
    for (const auto& [value, mark] : marks) {
      graph_.mark(values_[value], mark);
    }
    graph_.roots = translated(old_.roots, values_);
    return std::move(graph_);
  }

 private:
  static std::vector<ValueId> translated(std::span<const ValueId> ids,
                                         const std::vector<ValueId>& table) {
    std::vector<ValueId> result(ids.size());
    std::ranges::transform(ids, result.begin(), [&](ValueId id) { return table[id]; });
    return result;
  }

  const Graph& old_;
  Graph graph_;
  /// For each value of the old graph, the new one.
  std::vector<ValueId> values_;
};

/// Returns the graph, and whether one of the parts that it put in has an expansion of its own.
std::pair<Graph, bool> expand_once(const Graph& graph, const Marks& marks, bool slides) {
  const Tracker tracker(graph, marks, slides);
  Rewriter rewriter(graph);
  bool has_more = false;
  for (const NodeId id : graph.nodes()) {
    if (!tracker.choice(id).expands) {
      rewriter.copy(id);
      continue;
    }
    rewriter.inline_expansion(id);
    const Graph& parts = *graph.node(id).signature->expansion;
    has_more |= std::ranges::any_of(parts.nodes(), [&](NodeId part) {
      return parts.node(part).kind == Node::Kind::Call && parts.node(part).signature->expansion;
    });
  }
  return {std::move(rewriter).finish(marks), has_more};
}

}  // namespace

Graph expand(const Graph& graph, const Marks& marks, bool slides) {
  auto result = expand_once(graph, marks, slides);
  while (result.second) {
    result = expand_once(result.first, result.first.marks(), slides);
  }
  return std::move(result.first);
}

Graph fuse(Graph graph, Fuser fuser, bool slides) {
  if (fuser != nullptr) {
    const Tracker tracker(graph, graph.marks(), slides);
    Rewriter rewriter(graph);
    for (const NodeId id : graph.nodes()) {
      const auto fusion =
          graph.node(id).kind == Node::Kind::Call ? fuser(graph, tracker, id) : std::nullopt;
      fusion ? rewriter.replace(id, *fusion->signature, fusion->operands, fusion->sources)
             : rewriter.copy(id);
    }
    graph = std::move(rewriter).finish(graph.marks());
  }
  return prune(graph, Tracker(graph, graph.marks(), slides));
}

}  // namespace wholebatch::passes
