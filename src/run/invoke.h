#pragma once

// Running one kernel, on the whole batch or on a micro-batch.

#include <c10/util/SmallVector.h>

#include <span>

#include "aten/kernel.h"
#include "run/rows.h"

namespace wholebatch::run {

using Tensors = c10::SmallVector<at::Tensor, 4>;

struct Invocation {
  const Kernel& kernel;
  std::span<const c10::IValue> scalars;
  /// From the outermost. Empty for the whole call.
  std::span<const ir::Slice> slices;
  /// Undefined where only the shape is read. One that nothing else holds may be overwritten.
  Tensors operands;
  /// The geometry that each result must have.
  c10::SmallVector<const ir::Geometry*, 4> geometries;
  /// A partial result of it is wanted, and may then be wider than recorded.
  bool is_partial = false;
};

/// The results, each dense and exactly as recorded. Views of them rely on that.
Tensors invoke(Invocation call);

/// Whether the kernel can add its one result to `total` without making it first.
bool can_accumulate(const Invocation& call, const at::Tensor& total);
/// Does so.
void invoke_accumulating(Invocation call, const at::Tensor& total);

/// Whether this is the first call at its shape of a kernel that `is_tuned`. Ask once for each call.
bool tries_algorithms(const Invocation& call);

}  // namespace wholebatch::run
