#pragma once

#include "aten/kernel.h"
#include "record/operator_info.h"

namespace wholebatch::record {

/// Works out a call's results from its meta kernel, and its rule from the table. `counters` are
/// the operands known to count 0, 1, 2, ... Throws what the meta kernel throws, and returns null
/// if a placeholder cannot stand for a result.
std::shared_ptr<Kernel> infer_kernel(const rules::Call& call, const OperatorInfo& info,
                                     std::vector<int32_t> counters);

/// A tensor of this type on the meta device.
at::Tensor meta_like(const TensorType& type);

/// The two halves of a kernel, less its rule. The second is false if a placeholder cannot stand for
/// a result.
void take_arguments(Kernel& kernel, const rules::Call& call, const OperatorInfo& info);
bool take_returns(Kernel& kernel, const c10::FunctionSchema& schema, Stack returns,
                  at::Device device);

/// Fills in the returns that are arguments which the call wrote.
void return_targets(const c10::FunctionSchema& schema, const Stack& arguments, Stack& returns);

/// Whether the argument's value belongs to the node and not to its kernel.
bool is_scalar_data(const rules::Call& call, const OperatorInfo& info, size_t argument);

}  // namespace wholebatch::record
