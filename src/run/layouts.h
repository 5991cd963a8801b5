#pragma once

// Note [Channels last]
// On a CPU, oneDNN convolves images whose channels are innermost where they lie, and copies any
// other in and out. Nothing outside the executor sees the strides of a micro-batch. So around
// convolutions it keeps pieces in that order, wherever their maker and all their readers take any.

#include "plan/plan.h"

namespace wholebatch::run {

/// For each slot, whether its pieces have their channels last although it has not. May be empty.
std::vector<bool> find_channels_last(const plan::Plan& plan);

}  // namespace wholebatch::run
