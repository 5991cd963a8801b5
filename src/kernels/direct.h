#pragma once

// The engine's own loops for the CPU, in float and double. The executor calls them directly, with
// a dense `result` that it has allocated. Where noted, that may be the memory of an operand.

#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/ops.h"

namespace wholebatch::ops {

/// result = addend + left @ right, for matrices or batches of them. `addend` broadcasts, and may be
/// undefined or the result. ATen does the products that it is faster at.
void product(const at::Tensor& result, const at::Tensor& addend, const at::Tensor& left,
             const at::Tensor& right);

/// Adds each run of `total.numel()` elements of `input` to `total`. Both are contiguous.
void add_rows(const at::Tensor& total, const at::Tensor& input);

// These work along the last dimension of contiguous tensors. The result may be any of them.

void softmax(const at::Tensor& result, const at::Tensor& input, Softmax kind);
void softmax_backward(const at::Tensor& result, const at::Tensor& grad, const at::Tensor& output,
                      Softmax kind);
/// The gradient of the logits, where that of `log_probabilities` is zero but for `label_grads[i]`
/// at `labels[i]` in each row. A label of -1 stands for none, and one beyond the row for a class in
/// another piece.
void cross_entropy_backward(const at::Tensor& result, const at::Tensor& log_probabilities,
                            const at::Tensor& labels, const at::Tensor& label_grads);

/// Multiplies `input` by a mask that `draw` would fill with Bernoulli(`keep`) for this key and
/// window, divided by `divisor`. The result is arranged as the mask is, and may be the input.
void drop(const at::Tensor& result, const at::Tensor& input, int64_t key, double keep,
          double divisor, at::IntArrayRef window);

struct Window {
  int64_t size;
  int64_t stride;
  int64_t padding;
};

/// Over the last two dimensions of a contiguous tensor, with ATen's choice among equals and NaNs.
void max_pool(const at::Tensor& result, const at::Tensor& indices, const at::Tensor& input,
              Window rows, Window columns);

/// Draws a piece of a Bernoulli mask, on any device.
void draw_mask_into(const at::Tensor& mask, int64_t key, double keep, at::IntArrayRef window);

}  // namespace wholebatch::ops
