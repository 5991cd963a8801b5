// The fused attention kernels. Without dropout they run a micro-batch at a time. With dropout their
// masks would depend on where the batch is cut, so they are lowered to plain operators.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/ones.h>

#include <cmath>
#include <limits>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

/// `products` is the number of matrix products over [queries, keys] that the kernel makes.
void size_attention(Builder& builder, int products) {
  const ir::Geometry& query = builder.operand_geometry(builder.operand("query"));
  const int64_t keys = builder.operand_geometry(builder.operand("key")).sizes.at(2);
  builder.kernel().flops =
      2.0 * products * static_cast<double>(query.numel()) * static_cast<double>(keys);
  builder.copies_to_contiguous();
}

void cpu_attention(Builder& builder) {
  builder.pattern("query:bh__ key:bh__ value:bh__ ~attn_mask:bh__ -> bh__ bh_");
  size_attention(builder, 2);
}

/// The meta kernel of PyTorch 2.11 gives float log-sum-exps for double operands.
void fix_cpu_attention(const Call& /*call*/, at::Device /*device*/, Stack& returns) {
  const Tensor sums = returns[1].toTensor();
  const auto dtype = at::toOpMathType(returns[0].toTensor().scalar_type());
  returns[1] = at::empty_strided(sums.sizes(), sums.strides(), sums.options().dtype(dtype));
}

void cpu_attention_backward(Builder& builder) {
  builder.pattern(
      "grad_out:bh__ query:bh__ key:bh__ value:bh__ out:bh__ logsumexp:bh_ ~attn_mask:bh__ "
      "-> bh__ bh__ bh__");
  size_attention(builder, 5);
}

// Note [What attention saves]
// Besides its output, a GPU kernel returns log-sum-exps and the state of its generator, whose
// shapes, dtypes and devices vary with the kernel and the version. Only its own backward reads
// them. So they are opaque: each micro-batch hands what it really returned to its own backward.
// A lowered call returns its dropout mask as the seed, which is how its backward knows it.

/// Where a kernel returns the state of its generator: two tensors, from here on.
size_t seed_return(const Call& call) { return call.op().schema().returns().size() == 4 ? 2 : 6; }

void fix_gpu_attention(const Call& call, at::Device /*device*/, Stack& returns) {
  const Tensor output = returns[0].toTensor();
  for (const size_t i : {seed_return(call), seed_return(call) + 1}) {
    returns[i] = at::empty({output.size(0), 2}, output.options().dtype(at::kLong));
  }
  if (call.has("compute_log_sumexp") && !call.flag("compute_log_sumexp")) {
    returns[1] = Tensor();
  }
  if (call.has("return_debug_mask") && !call.flag("return_debug_mask")) {
    returns.back() = Tensor();
  }
}

/// Puts the batch first in all results, and in the operands that have all their dimensions.
void label_batch(Builder& builder) {
  const auto batch_first = [](int rank) {
    Builder::Labels labels(std::max(rank, 1), Builder::kWhole);
    labels[0] = 0;
    return labels;
  };
  const Kernel& kernel = builder.kernel();
  for (int32_t i = 0; i < std::ssize(kernel.operands); ++i) {
    const bool is_bias = kernel.call.operand_positions[i].index == builder.index("attn_bias");
    if (const int rank = builder.operand_geometry(i).rank(); !is_bias || rank == 4) {
      builder.label_operand(i, batch_first(rank), is_bias);
    }
  }
  for (int32_t i = 0; i < std::ssize(kernel.results); ++i) {
    builder.label_result(i, batch_first(builder.result_geometry(i).rank()));
  }
}

void gpu_attention(Builder& builder) {
  label_batch(builder);
  auto& results = builder.kernel().results;
  for (size_t i = 1; i < results.size(); ++i) {
    results[i].opaque = true;  // See Note [What attention saves].
  }
  size_attention(builder, 2);
}

void gpu_attention_backward(Builder& builder) {
  if (builder.number("dropout_p") == 0) {
    label_batch(builder);
  }
  size_attention(builder, 5);
  // The kernels sum the gradients in float32.
  for (Kernel::Result& result : builder.kernel().results) {
    result.workspace = result.geometry.numel() * static_cast<int64_t>(sizeof(float));
  }
}

/// The kernels cannot be tried on a miniature, since they trust what their forward saved.
Stack gpu_attention_backward_shapes(const Call& call) {
  Stack returns{at::empty_like(call.tensor("query")), at::empty_like(call.tensor("key")),
                at::empty_like(call.tensor("value"))};
  if (call.has("grad_input_mask")) {
    const Tensor bias = call.optional_tensor("attn_bias").value_or(Tensor());
    returns.emplace_back(bias.defined() && call["grad_input_mask"].toBoolList()[3]
                             ? bias.new_empty(bias.sizes())
                             : Tensor());
  }
  return returns;
}

/// Attention by its definition, in at least single precision, with a key head for each query head.
class PlainAttention {
 public:
  explicit PlainAttention(const Call& call)
      : query(widened(call, "query")),
        key(widened(call, "key")),
        value(widened(call, "value")),
        scale(call.has("scale") ? call.number("scale") : 1 / std::sqrt(query.size(3))),
        gain(call.number("dropout_p") == 1 ? 0 : 1 / (1 - call.number("dropout_p"))),
        scores(masked_scores(call)),
        weights(at::_safe_softmax(scores, -1)) {}

  Tensor query;
  Tensor key;
  Tensor value;
  double scale;
  double gain;
  Tensor scores;
  Tensor weights;

 private:
  static Tensor widened(const Call& call, const char* name) {
    const Tensor tensor = call.tensor(name);
    const int64_t group = call.tensor("query").size(1) / tensor.size(1);
    const Tensor wide = tensor.to(at::toOpMathType(tensor.scalar_type()));
    return wide.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
  }

  Tensor masked_scores(const Call& call) const {
    Tensor masked = (query * scale).matmul(key.mT());
    if (call.has("attn_bias")) {
      masked = masked + call.tensor("attn_bias");
    }
    if (call.flag("is_causal")) {
      // FlashAttention aligns the last query with the last key, and the others the first ones.
      const bool is_flash = call.op().schema().name().find("flash") != std::string::npos;
      const int64_t queries = query.size(2);
      const int64_t keys = key.size(2);
      const Tensor future = at::ones({queries, keys}, query.options().dtype(at::kBool))
                                .triu(1 + (is_flash ? keys - queries : 0));
      masked = masked.masked_fill(future, -std::numeric_limits<double>::infinity());
    }
    return masked;
  }
};

Returns lower_dropout_attention(const Call& call, Tracer& tracer) {
  const double rate = call.number("dropout_p");
  if (rate == 0 || call.flag("return_debug_mask") || !draws_by_counter(call, tracer)) {
    return std::nullopt;
  }
  const PlainAttention plain(call);
  const Tensor kept = at::empty_like(plain.weights, at::kBool).bernoulli_(1 - rate);
  Stack returns(call.op().schema().returns().size(), Tensor());
  returns[0] = ((plain.weights * kept).matmul(plain.value) * plain.gain)
                   .to(call.tensor("query").scalar_type());
  returns[1] = plain.scores.logsumexp(-1);
  returns[seed_return(call)] = kept;  // See Note [What attention saves].
  returns[seed_return(call) + 1] = at::empty({0}, kept.options());
  if (returns.size() > 4) {
    returns[4] = plain.query.size(2);
    returns[5] = plain.key.size(2);
  }
  return returns;
}

/// Sums the gradient over the query heads that share a head of `operand`.
Tensor gradient_of(const Tensor& operand, const Tensor& gradient) {
  const Tensor summed = gradient.size(1) == operand.size(1)
                            ? gradient
                            : gradient.unflatten(1, {operand.size(1), -1}).sum(2);
  return summed.to(operand.scalar_type());
}

Returns lower_dropout_attention_backward(const Call& call, Tracer& /*tracer*/) {
  if (!call.has("philox_seed") || call.tensor("philox_seed").scalar_type() != at::kBool) {
    return std::nullopt;
  }
  const Tensor kept = call.tensor("philox_seed");
  const PlainAttention plain(call);
  const Tensor grad = call.tensor("0").to(plain.query.scalar_type()) * plain.gain;
  const Tensor weighted = grad.matmul(plain.value.mT()) * kept * plain.weights;
  const Tensor score_grad = weighted - plain.weights * weighted.sum(-1, /*keepdim=*/true);
  Stack returns{gradient_of(call.tensor("query"), score_grad.matmul(plain.key) * plain.scale),
                gradient_of(call.tensor("key"), score_grad.mT().matmul(plain.query) * plain.scale),
                gradient_of(call.tensor("value"), (plain.weights * kept).mT().matmul(grad))};
  if (call.has("grad_input_mask")) {
    const Tensor bias = call.optional_tensor("attn_bias").value_or(Tensor());
    returns.emplace_back(bias.defined() && call["grad_input_mask"].toBoolList()[3]
                             ? score_grad.sum_to_size(bias.sizes()).to(bias.scalar_type())
                             : Tensor());
  }
  return returns;
}

}  // namespace

void add_attention(Table& table) {
  table["_scaled_dot_product_flash_attention_for_cpu"] = {.describe = cpu_attention,
                                                          .fix_returns = fix_cpu_attention};
  table.rule({"_scaled_dot_product_flash_attention_for_cpu_backward"}, cpu_attention_backward);
  for (const std::string kernel : {"flash", "efficient", "cudnn"}) {
    const std::string name = "_scaled_dot_product_" + kernel + "_attention";
    table[name + "."] = {.describe = gpu_attention,
                         .lower = lower_dropout_attention,
                         .fix_returns = fix_gpu_attention};
    table[name + "_backward."] = {.describe = gpu_attention_backward,
                                  .lower = lower_dropout_attention_backward,
                                  .meta = gpu_attention_backward_shapes};
  }
}

}  // namespace wholebatch::rules
