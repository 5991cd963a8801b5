#pragma once

// Note [Fusions]
// Some operators make a large tensor that says very little: a dropout mask, the one-hot gradient of
// a label, a gradient that is zero outside a slice, the zeros that a lookup adds into. A node that
// would read one is replaced by one that reads what that tensor was made from. Its maker then runs
// only if something else still wants it. A fused kernel takes its rule from one of the kernels that
// it stands for.

#include <optional>

#include "passes/rewrite.h"

namespace wholebatch::record {

/// The passes' Fuser for graphs of kernels.
std::optional<passes::Fusion> find_fusion(const ir::Graph& graph, const passes::Tracker& tracker,
                                          ir::NodeId id);

}  // namespace wholebatch::record
