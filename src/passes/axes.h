#pragma once

// Finding axes that nobody has marked.
//
// Each dimension of the largest values is a candidate. It is traced back to the leaves, marked
// there, and followed forward as a batch would be. The axes that leave the fewest bytes whole win.

#include <vector>

#include "passes/cuts.h"

namespace wholebatch::passes {

/// The marks of the few best axes, the best first.
std::vector<Marks> find_axes(const Graph& graph);

/// The marks from which an axis reaches this value in this layout.
Marks trace_back(const Graph& graph, ValueId id, Layout layout);

/// Cuts large values that are still whole, along axes of their own. Returns whether it did.
bool cut_the_rest(Cuts& cuts);

}  // namespace wholebatch::passes
