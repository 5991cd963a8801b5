#pragma once

// The passes that replace nodes: expansion and fusion.

#include <optional>
#include <vector>

#include "passes/track.h"

namespace wholebatch::passes {

/// Puts their expansions in the place of the nodes that take the axis better so, and marks the
/// result with `marks`. See Note [Expansions].
Graph expand(const Graph& graph, const Marks& marks, bool slides);

/// One node that gives the one result of another, from earlier values.
struct Fusion {
  std::shared_ptr<const Signature> signature;
  std::vector<ValueId> operands;
  Sources sources = kNoSources;
};

/// A front end's patterns. See Note [Fusions].
using Fuser = std::optional<Fusion> (*)(const Graph& graph, const Tracker& tracker, NodeId id);

/// Replaces what `fuser` finds, and drops the nodes that were there only to feed it.
Graph fuse(Graph graph, Fuser fuser, bool slides);

}  // namespace wholebatch::passes
