#pragma once

// Kernels by signature, from a bounded cache that all blocks share. A step that repeats therefore
// runs no meta kernel again, and its plan is found by the kernels' ids.

#include <c10/util/FunctionRef.h>

#include <memory>

#include "aten/kernel.h"
#include "record/expansion.h"
#include "record/operator_info.h"

namespace wholebatch::record {

using KernelPtr = std::shared_ptr<const Kernel>;

/// As `infer_kernel`, with its expansion.
KernelPtr call_kernel(const rules::Call& call, const OperatorInfo& info,
                      std::vector<int32_t> counters, Expander& expander);

KernelPtr input_kernel(TensorType type);
/// In these two, the view's offset counts from the start of the dense base.
KernelPtr view_kernel(const TensorType& base, const TensorType& view);
KernelPtr scatter_kernel(const TensorType& base, const TensorType& view);
/// Makes a dense copy.
KernelPtr copy_kernel(const TensorType& type);
/// The same into another dtype or other strides.
KernelPtr copy_kernel(const TensorType& type, const TensorType& result);
/// These two take a ticket as their scalar. The second has one byte as its result, so that it can
/// be asked for. See Note [Shards].
KernelPtr unshard_kernel(const TensorType& weight);
KernelPtr reshard_kernel(const TensorType& gradient);
/// The kernel that stands for `reader` and for `maker`, which makes its operand.
KernelPtr fused_kernel(const char* name, const Kernel& reader, const Kernel& maker,
                       c10::function_ref<void(Kernel&)> finish);

}  // namespace wholebatch::record
