// Attention with dropout on a GPU. The mask of a fused kernel depends on the piece that it is
// given, so these compute attention by its definition, with a counter-based mask. They take a tile
// of queries at a time and keep nothing: backward computes the weights and the mask again.

#include "kernels/dropout_attention.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include <limits>

#include "kernels/direct.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;

/// [batch, heads, length, width], with the heads inside the length as in the fused kernels.
Tensor fused_like(const Tensor& tensor, int64_t width) {
  return at::empty({tensor.size(0), tensor.size(2), tensor.size(1), width}, tensor.options())
      .transpose(1, 2);
}

/// In at least single precision.
Tensor wide_product(const Tensor& left, const Tensor& right) {
  const at::ScalarType wide = at::toOpMathType(left.scalar_type());
  return left.is_cuda() && wide != left.scalar_type() ? at::bmm(left, right, wide)
                                                      : left.to(wide).bmm(right.to(wide));
}

void scale_into(Tensor out, const Tensor& matrices, double factor) {
  at::mul_out(out, matrices.view(out.sizes()), at::scalar_tensor(factor, at::kDouble));
}

/// Its matrices are [batch * key heads, the queries of all heads of one group, width].
class DropoutTile {
 public:
  DropoutTile(const DropoutAttention& call, const Tensor& keys, const Tensor& values, int64_t first)
      : call_(call),
        first_(first),
        count_(std::min(call.tile, call.query.size(2) - first)),
        seen_(call.is_causal ? std::clamp<int64_t>(call.diagonal + first + count_, 1, keys.size(1))
                             : keys.size(1)),
        keys(keys.narrow(1, 0, seen_)),
        values(values.narrow(1, 0, seen_)),
        queries(scaled_queries()),
        weights(find_weights()),
        kept(draw_mask()) {}

  Tensor rows_of(const Tensor& tensor) const { return tensor.narrow(2, first_, count_); }
  Tensor as_matrices(const Tensor& rows) const {
    return rows.contiguous().view({keys.size(0), -1, rows.size(3)});
  }
  Tensor by_head(const Tensor& matrices) const {
    return matrices.view({call_.query.size(0), call_.query.size(1), count_, seen_});
  }
  /// Of a tensor that broadcasts against all scores.
  Tensor part_of(Tensor bias) const {
    bias = bias.dim() > 1 && bias.size(-2) > 1 ? bias.narrow(-2, first_, count_) : bias;
    return bias.dim() > 0 && bias.size(-1) > 1 ? bias.narrow(-1, 0, seen_) : bias;
  }
  Tensor kept_weights() const {
    Tensor narrow = at::empty(weights.sizes(), values.options());
    return at::mul_out(narrow, weights, kept);
  }

 private:
  Tensor scaled_queries() const {
    const Tensor rows = rows_of(call_.query);
    const Tensor scaled = at::empty(rows.sizes(), rows.options());
    scale_into(scaled, rows, call_.scale);
    return as_matrices(scaled);
  }

  Tensor find_weights() const {
    const Tensor scores = wide_product(queries, keys.mT());
    if (present(call_.bias)) {
      by_head(scores).add_(part_of(call_.bias.value()));
    }
    if (call_.is_causal) {
      const Tensor future = at::ones({count_, seen_}, scores.options().dtype(at::kBool))
                                .triu_(1 + call_.diagonal + first_);
      by_head(scores).masked_fill_(future, -std::numeric_limits<double>::infinity());
    }
    const bool may_hide_all = present(call_.bias) || (call_.is_causal && call_.diagonal < 0);
    return may_hide_all ? at::_safe_softmax(scores, -1) : scores.softmax(-1);
  }

  /// The call's window counts the elements of the queries, and a row of scores stands for each row.
  Tensor draw_mask() const {
    const int64_t all = call_.key.size(2);
    std::vector<int64_t> window;
    for (const int64_t elements : call_.window) {
      window.push_back(elements / call_.query.size(3) * all);
    }
    window.insert(window.end(), {first_ * all, count_ * all, call_.query.size(2) * all});
    window.insert(window.end(), {0, seen_, all});
    Tensor mask = at::empty(weights.sizes(), weights.options().dtype(at::kBool));
    draw_mask_into(mask, call_.seed, 1 - call_.rate, window);
    return mask;
  }

  const DropoutAttention& call_;
  int64_t first_;
  int64_t count_;
  /// The keys that any of its queries sees.
  int64_t seen_;

 public:
  Tensor keys;
  Tensor values;
  Tensor queries;
  Tensor weights;
  Tensor kept;
};

double gain_of(const DropoutAttention& call) { return call.rate == 1 ? 0 : 1 / (1 - call.rate); }

Tensor flat_heads(const Tensor& tensor) { return tensor.contiguous().flatten(0, 1); }

Tensor attend(const DropoutAttention& call) {
  Tensor output = fused_like(call.query, call.value.size(3));
  if (output.is_meta()) {
    return output;
  }
  const Tensor keys = flat_heads(call.key);
  const Tensor values = flat_heads(call.value);
  for (int64_t first = 0; first < call.query.size(2); first += call.tile) {
    const DropoutTile tile(call, keys, values, first);
    scale_into(tile.rows_of(output), wide_product(tile.kept_weights(), tile.values), gain_of(call));
  }
  return output;
}

/// Adds a tile's gradient of the first keys to that of them all.
void add_term(Tensor& total, Tensor term, int64_t keys) {
  if (!total.defined() && term.size(1) == keys) {
    total = std::move(term);
    return;
  }
  total = total.defined() ? total : term.new_zeros({term.size(0), keys, term.size(2)});
  total.narrow(1, 0, term.size(1)).add_(term);
}

Gradients differentiate(const DropoutAttention& call, const Tensor& grad, bool wants_bias_grad) {
  const auto like = [](const Tensor& tensor) { return fused_like(tensor, tensor.size(3)); };
  const Tensor query_grad = like(call.query);
  const Tensor key_grad = like(call.key);
  const Tensor value_grad = like(call.value);
  const Tensor bias = call.bias.value_or(Tensor());
  Tensor bias_grad = wants_bias_grad ? bias.new_empty(bias.sizes()) : Tensor();
  if (grad.is_meta()) {
    return {query_grad, key_grad, value_grad, bias_grad};
  }
  const double gain = gain_of(call);
  const Tensor keys = flat_heads(call.key);
  const Tensor values = flat_heads(call.value);
  Tensor key_total;
  Tensor value_total;
  bias_grad = wants_bias_grad ? bias_grad.zero_() : bias_grad;
  for (int64_t first = 0; first < call.query.size(2); first += call.tile) {
    const DropoutTile tile(call, keys, values, first);
    const Tensor rows = tile.as_matrices(tile.rows_of(grad));
    add_term(value_total, wide_product(tile.kept_weights().mT(), rows), keys.size(1));
    Tensor scores = at::_softmax_backward_data(wide_product(rows, tile.values.mT()).mul_(tile.kept),
                                               tile.weights, -1, tile.weights.scalar_type());
    if (wants_bias_grad) {
      const Tensor part = tile.part_of(bias_grad);
      part.add_(tile.by_head(scores).sum_to_size(part.sizes()), gain);
    }
    scores = scores.to(rows.scalar_type());
    scale_into(tile.rows_of(query_grad), wide_product(scores, tile.keys), gain * call.scale);
    add_term(key_total, wide_product(scores.mT(), tile.queries), keys.size(1));
  }
  scale_into(key_grad, key_total, gain);
  scale_into(value_grad, value_total, gain);
  return {query_grad, key_grad, value_grad, bias_grad};
}

Tensor forward_kernel(const Tensor& query, const Tensor& key, const Tensor& value,
                      const OptionalTensor& bias, const at::Scalar& seed, double rate, double scale,
                      bool is_causal, int64_t diagonal, int64_t tile, at::IntArrayRef window) {
  return attend(
      {query, key, value, bias, seed.toLong(), rate, scale, is_causal, diagonal, tile, window});
}

Gradients backward_kernel(const Tensor& grad, const Tensor& query, const Tensor& key,
                          const Tensor& value, const OptionalTensor& bias, const at::Scalar& seed,
                          double rate, double scale, bool is_causal, int64_t diagonal, int64_t tile,
                          at::IntArrayRef window, bool wants_bias_grad) {
  return differentiate(
      {query, key, value, bias, seed.toLong(), rate, scale, is_causal, diagonal, tile, window},
      grad, wants_bias_grad);
}

}  // namespace

Tensor dropout_attention(const DropoutAttention& call) {
  static const auto op = find_op("wholebatch::dropout_attention", forward_kernel);
  return op.call(call.query, call.key, call.value, call.bias, call.seed, call.rate, call.scale,
                 call.is_causal, call.diagonal, call.tile, call.window);
}

Gradients dropout_attention_backward(const DropoutAttention& call, const Tensor& grad,
                                     bool wants_bias_grad) {
  static const auto op = find_op("wholebatch::dropout_attention_backward", backward_kernel);
  return op.call(grad, call.query, call.key, call.value, call.bias, call.seed, call.rate,
                 call.scale, call.is_causal, call.diagonal, call.tile, call.window,
                 wants_bias_grad);
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  const std::string shared =
      "Tensor query, Tensor key, Tensor value, Tensor? attn_bias, Scalar seed, float rate, "
      "float scale, bool is_causal, int diagonal, int tile, int[] window";
  library.def(("dropout_attention(" + shared + ") -> Tensor").c_str());
  library.def(("dropout_attention_backward(Tensor grad, " + shared +
               ", bool wants_bias_grad) -> (Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.impl("dropout_attention", kAnyDevice, forward_kernel);
  library.impl("dropout_attention_backward", kAnyDevice, backward_kernel);
}

}  // namespace wholebatch::ops
