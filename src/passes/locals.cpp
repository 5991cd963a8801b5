#include "passes/locals.h"

#include <algorithm>
#include <ranges>

namespace wholebatch::passes {
namespace {

constexpr int64_t kLeastLocalBytes = 1 << 14;
/// No reader makes more nodes than this for one operand.
constexpr int64_t kLongestChain = 48;

}  // namespace

std::vector<bool> find_weight_copies(const Graph& graph) {
  // Four bits become an int64 on the way.
  constexpr int64_t kMostGrowth = 32;
  std::vector<bool> is_copy(graph.node_count());
  if (std::ranges::none_of(std::views::iota(0, graph.value_count()),
                           [&](ValueId id) { return graph.value(id).is_data; })) {
    return is_copy;
  }
  // The largest leaf behind each node, or -1 if it is no copy of weights.
  std::vector<int64_t> source_bytes(graph.node_count(), -1);
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph.node(id);
    if (node.kind != Node::Kind::Call) {
      source_bytes[id] =
          graph.value(node.first_result).is_data ? -1 : graph.bytes(node.first_result);
      continue;
    }
    int64_t most = 0;
    bool from_weights = node.signature->flops == 0 && graph.results(id).size() == 1;
    if (node.signature->is_remote) {
      most = graph.bytes(node.first_result);
    }
    graph.for_inputs(id, [&](size_t, ValueId value) {
      from_weights &= source_bytes[graph.value(value).node] >= 0;
      most = std::max(most, source_bytes[graph.value(value).node]);
    });
    is_copy[id] = from_weights && graph.bytes(node.first_result) <= kMostGrowth * most;
    source_bytes[id] = is_copy[id] ? most : -1;
  }
  return is_copy;
}

std::vector<bool> find_locals(const Cuts& cuts) {
  const Graph& graph = cuts.graph();
  std::vector<bool> is_local(graph.node_count());
  std::vector<bool> from_weights(graph.node_count());
  std::vector<int64_t> chain(graph.node_count());
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph.node(id);
    if (node.kind != Node::Kind::Call) {
      from_weights[id] = !graph.value(node.first_result).is_data;
      continue;
    }
    from_weights[id] = !cuts.cut(id);
    int64_t length = 1;
    graph.for_inputs(id, [&](size_t, ValueId value) {
      const NodeId maker = graph.value(value).node;
      from_weights[id] = from_weights[id] && from_weights[maker];
      length += chain[maker];
    });
    const auto is_large = [&](ValueId value) {
      return graph.bytes(value) >= kLeastLocalBytes && !graph.type(value).opaque;
    };
    is_local[id] = from_weights[id] && !node.is_view() && node.signature->flops == 0 &&
                   graph.results(id).size() == 1 && is_large(node.first_result) &&
                   length <= kLongestChain && !node.signature->is_remote;
    chain[id] = is_local[id] || node.is_view() ? length - (node.is_view() ? 1 : 0) : 0;
  }

  std::vector<bool> is_needed_whole(graph.node_count());
  const auto need = [&](ValueId value) { is_needed_whole[graph.value(value).node] = true; };
  std::ranges::for_each(graph.roots, need);
  for (const NodeId id : std::views::reverse(graph.nodes())) {
    is_local[id] = is_local[id] && !is_needed_whole[id];
    const Node& node = graph.node(id);
    const bool runs_whole = node.is_view() ? is_needed_whole[id] : !is_local[id] && !cuts.cut(id);
    graph.for_inputs(id, [&](size_t index, ValueId value) {
      // A piece that needs a few of its rows would make them all.
      if (runs_whole || node.signature->rule.operand_layout(index, cuts.cut(id))) {
        need(value);
      }
    });
  }
  return is_local;
}

}  // namespace wholebatch::passes
