#pragma once

// Dead code: the part of a graph that some values need, as a graph of its own.

#include <span>
#include <vector>

#include "passes/track.h"

namespace wholebatch::passes {

struct Extract {
  /// Its leaves come first, and equal views are one. So equal steps give equal graphs, whatever
  /// else was recorded.
  Graph graph;
  /// For each of its values and nodes, the one in the graph that it was taken from.
  std::vector<ValueId> old_values;
  std::vector<NodeId> old_nodes;
  /// The other way, or kNone.
  std::vector<ValueId> new_values;
  int32_t leaf_count = 0;
};

/// Known values become leaves, which are marked as `tracker` found them. `effects` are nodes that
/// must run although they have no result.
Extract extract(const Graph& graph, const Tracker& tracker, std::span<const ValueId> roots,
                std::span<const NodeId> effects);

/// The graph without the nodes that neither its roots nor its effects need.
Graph prune(const Graph& graph, const Tracker& tracker);

}  // namespace wholebatch::passes
