#pragma once

// The engine's operators for attention with dropout. Like those of ops.h, they are recorded.

#include "kernels/ops.h"

namespace wholebatch::ops {

struct DropoutAttention {
  /// [batch, heads, length, width]. A head of the keys may serve a group of the queries' heads.
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  OptionalTensor bias;
  /// The key of the draw.
  int64_t seed = 0;
  double rate = 0;
  double scale = 1;
  /// Under a causal mask, the first query sees the keys up to `diagonal`.
  bool is_causal = false;
  int64_t diagonal = 0;
  /// How many queries are taken at a time.
  int64_t tile = 1;
  /// Where these queries lie in a contiguous tensor of all of them.
  at::IntArrayRef window;
};

/// Of the query, the key, the value and the bias.
using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

at::Tensor dropout_attention(const DropoutAttention& call);
Gradients dropout_attention_backward(const DropoutAttention& call, const at::Tensor& grad,
                                     bool wants_bias_grad);

}  // namespace wholebatch::ops
