#pragma once

// Attention for a run of queries, by ATen's fused kernels.
//
// Note [Tiles of keys]
// Most kernels start a causal mask at the first query and the first key. Queries from further down
// take two calls: one for the keys that they all see, and a causal one for those on the diagonal.
// The outputs are merged by their log-sum-exps. Given the merged output and log-sum-exp, each
// tile's backward kernel returns that tile's share of the gradients.

#include <ATen/core/Tensor.h>

#include <optional>

namespace wholebatch::ops {

/// The tensors are [batch, heads, length, width], without dropout.
struct Attention {
  enum class Kernel : uint8_t { Cpu, Flash, Efficient, Cudnn };

  Kernel kernel;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
  std::optional<double> scale;
  /// Under a causal mask, query `i` sees the keys up to `i + diagonal`. With a bias it must be 0.
  std::optional<int64_t> diagonal;
};

struct Attended {
  at::Tensor output;
  /// [batch, heads, queries], whatever the kernel's own shape.
  at::Tensor log_sum_exp;
};

struct AttentionGrads {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
};

Attended attend(const Attention& attention, bool wants_log_sum_exp);
AttentionGrads attend_backward(const Attention& attention, const Attended& attended,
                               const at::Tensor& grad, bool wants_bias_grad);

}  // namespace wholebatch::ops
