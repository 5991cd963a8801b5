#pragma once

// Compiled code, and a convolution in another layout, round differently from the plain call. A step
// may compute one value twice, by itself or in two sweeps, and compare the two. See Note [Ties].

#include "plan/program.h"

namespace wholebatch::run {

/// For each op, whether it has to give the bits of the plain call. Empty if no op has to.
std::vector<bool> find_tied_ops(const plan::Program& program);

}  // namespace wholebatch::run
