#pragma once

// PyTorch ships oneDNN, but on x86 it has no operator that gives it a plain float32 product of any
// strides. Benchmarks compare the engine's loops with that product.

#include <ATen/core/Tensor.h>

namespace wholebatch {

bool has_onednn_product();

/// Sets `result` to `left @ right`, or adds that to it. For float32 matrices and batches of them.
void onednn_product(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
                    bool adds);

}  // namespace wholebatch
