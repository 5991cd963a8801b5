#pragma once

// Note [Miniatures]
// Many of PyTorch's meta kernels are written in Python, so a LibTorch program has none for `relu`,
// `convolution` or attention. Their results are found by running the real kernel on a miniature of
// the call. A rule says along which factors an operator can be cut, so each of those is cut down to
// two positions, and is then grown back in the results. That gives the real kernel's own shapes,
// dtypes and order of strides, for about the work of two rows, once for each signature.
//
// Meta kernels in Python also combine the operands of an element-wise operator in their own order,
// and so can arrive at other strides. A miniature of such a call is tiny, and settles the matter.

#include "record/operator_info.h"

namespace wholebatch::record {

/// Whether the operator has a rule and no meta kernel of its own, and shapes that data has no say
/// in.
bool can_try_miniature(const rules::Call& call, const OperatorInfo& info);

/// What a meta kernel would return for the call. Throws what the real kernel throws.
Stack returns_by_miniature(const rules::Call& call, const OperatorInfo& info);

/// The same, if the call works element by element and its meta kernel gave `kernel` other strides.
std::optional<Stack> corrected_returns(const Kernel& kernel, const rules::Call& call,
                                       const OperatorInfo& info);

}  // namespace wholebatch::record
