#pragma once

// Note [Fusions]
// Some operators make a large tensor that says very little: a dropout mask, the one-hot gradient of
// a label, a gradient that is zero outside a slice. A node that would read one is recorded to read
// what that tensor was made from. Its maker then runs only if something else still wants it. A
// fused kernel takes its rule from one of the kernels that it stands for.

#include <optional>

#include "record/trace.h"

namespace wholebatch::record {

/// Adds a fused node that gives the one result of this call, if there is one to be had.
std::optional<ValueId> add_fused(Trace& trace, const Kernel& kernel,
                                 std::span<const ValueId> operands);

}  // namespace wholebatch::record
