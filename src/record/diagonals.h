#pragma once

// No view of some rows of a square matrix holds their part of its diagonal, since that starts in
// another column each time. So reading and writing it expand to kernels that are told where.

#include "aten/kernel.h"

namespace wholebatch::record {

/// Gives the kernel of a view, or of a write through it, an expansion if that is such a diagonal.
void expand_diagonal(Kernel& kernel, const TensorType& base, const TensorType& view);

}  // namespace wholebatch::record
