#include "kernels/attention.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <limits>

namespace wholebatch::ops {
namespace {

using at::Tensor;
using Kernel = Attention::Kernel;

/// One call of a kernel, on the keys from `first`.
struct Tile {
  Kernel kernel;
  int64_t first;
  Tensor key;
  Tensor value;
  bool is_causal;
};

// See Note [Tiles of keys].
c10::SmallVector<Tile, 2> tiles_of(const Attention& attention) {
  if (!attention.diagonal || attention.bias.defined()) {
    return {{attention.kernel, 0, attention.key, attention.value, attention.diagonal.has_value()}};
  }
  const int64_t end =
      std::min(*attention.diagonal + attention.query.size(2), attention.key.size(2));
  // FlashAttention aligns the last query with the last key, and so needs one call.
  const int64_t middle = attention.kernel == Kernel::Flash ? 0 : std::min(*attention.diagonal, end);
  c10::SmallVector<Tile, 2> tiles;
  const auto add = [&](int64_t first, int64_t count, bool is_causal) {
    // cuDNN refuses a single key, which all queries see.
    const bool falls_back = attention.kernel == Kernel::Cudnn && count == 1;
    tiles.push_back({falls_back ? Kernel::Flash : attention.kernel, first,
                     attention.key.narrow(2, first, count), attention.value.narrow(2, first, count),
                     is_causal && !falls_back});
  };
  if (middle > 0) {
    add(0, middle, false);
  }
  if (end > middle || tiles.empty()) {
    add(middle, end - middle, true);
  }
  return tiles;
}

std::optional<Tensor> optional(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

Attended attend_tile(const Attention& attention, const Tile& tile, bool wants_log_sum_exp) {
  const Tensor& query = attention.query;
  const auto take = [&](const auto& returns) {
    return Attended{
        std::get<0>(returns),
        wants_log_sum_exp ? std::get<1>(returns).flatten(2).narrow(2, 0, query.size(2)) : Tensor()};
  };
  const std::optional<Tensor> bias = optional(attention.bias);
  switch (tile.kernel) {
    case Kernel::Flash:
      return take(at::_scaled_dot_product_flash_attention(query, tile.key, tile.value, 0,
                                                          tile.is_causal, false, attention.scale));
    case Kernel::Efficient:
      return take(at::_scaled_dot_product_efficient_attention(query, tile.key, tile.value, bias,
                                                              wants_log_sum_exp, 0, tile.is_causal,
                                                              attention.scale));
    case Kernel::Cudnn:
      return take(at::_scaled_dot_product_cudnn_attention(query, tile.key, tile.value, bias,
                                                          wants_log_sum_exp, 0, tile.is_causal,
                                                          false, attention.scale));
    case Kernel::Cpu:
      break;
  }
  return take(at::_scaled_dot_product_flash_attention_for_cpu(
      query, tile.key, tile.value, 0, tile.is_causal, bias, attention.scale));
}

/// On CUDA the memory-efficient kernel reads whole blocks of queries, and fills the last like this.
Tensor padded(const Tensor& log_sum_exp) {
  constexpr int64_t kBlock = 32;
  const int64_t rest =
      at::Context::hasROCM() ? 0 : (kBlock - log_sum_exp.size(2) % kBlock) % kBlock;
  return at::constant_pad_nd(log_sum_exp, {0, rest}, std::numeric_limits<double>::infinity())
      .contiguous();
}

AttentionGrads attend_tile_backward(const Attention& attention, const Tile& tile,
                                    const Attended& attended, const Tensor& grad,
                                    bool wants_bias_grad) {
  const Tensor& query = attention.query;
  const auto& [output, sums] = attended;
  const int64_t queries = query.size(2);
  const int64_t keys = tile.key.size(2);
  const auto take = [](const auto& returns) {
    return AttentionGrads{std::get<0>(returns), std::get<1>(returns), std::get<2>(returns)};
  };
  // Without dropout, no kernel reads the state of the generator.
  const auto state = [&](at::IntArrayRef sizes, at::ScalarType dtype) {
    return at::empty(sizes, query.options().dtype(dtype));
  };
  switch (tile.kernel) {
    case Kernel::Flash:
      return take(at::_scaled_dot_product_flash_attention_backward(
          grad, query, tile.key, tile.value, output, sums.contiguous(), {}, {}, queries, keys, 0,
          tile.is_causal, state({2}, at::kUInt64), state({}, at::kUInt64), attention.scale));
    case Kernel::Efficient: {
      const Tensor unused = at::empty({}, at::kLong);
      return std::make_from_tuple<AttentionGrads>(
          at::_scaled_dot_product_efficient_attention_backward(
              grad, query, tile.key, tile.value, attention.bias, output, padded(sums), unused,
              unused, 0, {true, true, true, wants_bias_grad}, tile.is_causal, attention.scale));
    }
    case Kernel::Cudnn:
      return take(at::_scaled_dot_product_cudnn_attention_backward(
          grad, query, tile.key, tile.value, output, sums.contiguous().unsqueeze(3),
          state({}, at::kLong), state({}, at::kLong), attention.bias, {}, {}, queries, keys, 0,
          tile.is_causal, attention.scale));
    case Kernel::Cpu:
      break;
  }
  return take(at::_scaled_dot_product_flash_attention_for_cpu_backward(
      grad, query, tile.key, tile.value, output, sums, 0, tile.is_causal, optional(attention.bias),
      attention.scale));
}

/// Puts a tile's gradient into that of all `keys`, which is arranged as the kernels arrange theirs.
void place(Tensor& all, Tensor part, int64_t first, int64_t keys) {
  if (part.size(2) == keys) {
    all = std::move(part);
    return;
  }
  if (!all.defined()) {
    all = part.new_zeros({part.size(0), keys, part.size(1), part.size(3)}).transpose(1, 2);
  }
  all.narrow(2, first, part.size(2)).copy_(part);
}

}  // namespace

Attended attend(const Attention& attention, bool wants_log_sum_exp) {
  const auto tiles = tiles_of(attention);
  Attended merged = attend_tile(attention, tiles[0], wants_log_sum_exp || tiles.size() > 1);
  if (tiles.size() > 1) {
    const auto [output, sums] = attend_tile(attention, tiles[1], true);
    const Tensor share = (sums - merged.log_sum_exp).sigmoid_().unsqueeze(3);
    merged.output.lerp_(output, share.to(output.scalar_type()));
    merged.log_sum_exp = merged.log_sum_exp.logaddexp(sums);
  }
  return merged;
}

AttentionGrads attend_backward(const Attention& attention, const Attended& attended,
                               const Tensor& grad, bool wants_bias_grad) {
  AttentionGrads grads;
  for (const Tile& tile : tiles_of(attention)) {
    AttentionGrads part = attend_tile_backward(attention, tile, attended, grad, wants_bias_grad);
    grads.query = grads.query.defined() ? grads.query.add_(part.query) : part.query;
    place(grads.key, std::move(part.key), tile.first, attention.key.size(2));
    place(grads.value, std::move(part.value), tile.first, attention.key.size(2));
    grads.bias = part.bias;
  }
  return grads;
}

}  // namespace wholebatch::ops
