#pragma once

// Note [Local values]
// A sweep needs all its whole operands from its start to its end. For copies of weights, such as
// dequantised ones or autocast's, that is a second model. So such a value can be local instead:
// like a view, it is in no schedule, and each reader makes it anew for each micro-batch, and drops
// it.

#include <vector>

#include "passes/cuts.h"

namespace wholebatch::passes {

/// For each node, whether it makes a copy of weights: with little work, from leaves that owe
/// nothing to the batch, and not many times as large as those. In a step that has split nothing,
/// none does. No axis is sought for these, since their readers need them whole.
std::vector<bool> find_weight_copies(const Graph& graph);

/// For each node, whether it is better local: it is large, does little work, follows from weights
/// alone, and only nodes that are cut need it.
std::vector<bool> find_locals(const Cuts& cuts);

}  // namespace wholebatch::passes
