// The fused attention kernels. They are cut along the batch, the heads and the queries. With
// dropout their masks would depend on the cut, so the engine's own operators take their place.

#include "kernels/attention.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <limits>

#include "aten/internals.h"
#include "kernels/dropout_attention.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

using Fused = ops::Attention::Kernel;

Fused kernel_of(const Call& call) {
  const std::string& name = call.op().schema().name();
  const auto says = [&](const char* word) { return name.find(word) != std::string::npos; };
  if (says("flash")) {
    return says("cpu") ? Fused::Cpu : Fused::Flash;
  }
  return says("cudnn") ? Fused::Cudnn : Fused::Efficient;
}

const char* bias_name(const Call& call) {
  return kernel_of(call) == Fused::Cpu ? "attn_mask" : "attn_bias";
}

bool wants_bias_grad(const Call& call) {
  return call.has("grad_input_mask")
             ? call.has("attn_bias") && call["grad_input_mask"].toBoolList()[3]
             : call.flag("wants_bias_grad");
}

/// Under a causal mask, the last key that the first query sees. FlashAttention aligns the last
/// query with the last key, and the others the first ones.
int64_t diagonal_of(const Call& call) {
  return kernel_of(call) == Fused::Flash ? call.tensor("key").size(2) - call.tensor("query").size(2)
                                         : 0;
}

Tensor without_future(const Tensor& scores, const Call& call) {
  const Tensor future = at::ones({call.tensor("query").size(2), call.tensor("key").size(2)},
                                 scores.options().dtype(at::kBool))
                            .triu(1 + diagonal_of(call));
  return scores.masked_fill(future, -std::numeric_limits<double>::infinity());
}

bool is_plain(const Call& call) {
  return call.number("dropout_p") == 0 && !call.flag("return_debug_mask");
}

/// The diagonal comes after the schema's arguments.
ops::Attention attention_of(const Call& call) {
  return {kernel_of(call),
          call.tensor("query"),
          call.tensor("key"),
          call.tensor("value"),
          call.optional_tensor(bias_name(call)).value_or(Tensor()),
          call["scale"].toOptional<double>(),
          call.flag("is_causal") ? std::optional(call.arguments().back().toInt()) : std::nullopt};
}

void run_forward(const c10::OperatorHandle& op, Stack& stack) {
  const Call call(op, stack);
  const bool wants_sums = !call.has("compute_log_sumexp") || call.flag("compute_log_sumexp");
  auto [output, sums] = ops::attend(attention_of(call), wants_sums);
  stack = {std::move(output), std::move(sums)};
}

void run_backward(const c10::OperatorHandle& op, Stack& stack) {
  const Call call(op, stack);
  const ops::Attention attention = attention_of(call);
  // A forward call that was not recorded returned these in its kernel's own shape.
  const Tensor sums = call.tensor("logsumexp").flatten(2).narrow(2, 0, attention.query.size(2));
  auto [query, key, value, bias] = ops::attend_backward(attention, {call.tensor("out"), sums},
                                                        call.tensor("0"), wants_bias_grad(call));
  stack = {std::move(query), std::move(key), std::move(value), std::move(bias)};
}

/// Each head of the keys serves a group of heads of the queries. Either count can be cut.
void add_heads(Builder& builder, bool is_backward) {
  const int64_t heads = builder.tensor("query").size(1);
  const int64_t key_heads = builder.tensor("key").size(1);
  if (key_heads == 0 || heads % key_heads != 0 || builder.tensor("value").size(1) != key_heads) {
    return;
  }
  ir::Factor groups{key_heads};
  ir::Factor members{heads / key_heads};
  const auto add = [&](std::vector<ir::Place> ir::Factor::* side, const ir::Geometry& geometry,
                       bool is_key) {
    const bool has_heads = !is_key && geometry.rank() >= 3 && geometry.sizes[1] == heads;
    (groups.*side)
        .push_back(is_key || has_heads ? ir::Place{1, is_key ? 1 : members.size} : ir::Place{});
    (members.*side).push_back(has_heads ? ir::Place{1, 1} : ir::Place{});
  };
  const Kernel& kernel = builder.kernel();
  for (int32_t i = 0; i < std::ssize(kernel.operands); ++i) {
    add(&ir::Factor::operands, builder.operand_geometry(i),
        i == builder.operand("key") || i == builder.operand("value"));
  }
  for (int32_t i = 0; i < std::ssize(kernel.results); ++i) {
    add(&ir::Factor::results, builder.result_geometry(i), is_backward && (i == 1 || i == 2));
  }
  if (std::ranges::all_of(groups.results, &ir::Place::operator bool)) {
    builder.add_factor(std::move(groups));
    builder.add_factor(std::move(members));
  }
}

/// The keys and values stay whole along their length, and their gradients are summed.
void label_attention(Builder& builder, bool is_backward) {
  const bool is_causal = builder.flag("is_causal");
  const std::optional<Tensor> bias = builder.optional_tensor(bias_name(builder));
  const int32_t diagonal = builder.append_argument(diagonal_of(builder));
  builder.kernel().implementation.substitute = is_backward ? run_backward : run_forward;
  builder.kernel().slicing.can_widen = kernel_of(builder) == Fused::Cpu;
  if (bias && bias->dim() == 3) {
    return;  // The kernels disagree on what its first dimension is.
  }
  const bool cuts_queries = !is_causal || (!bias && diagonal_of(builder) >= 0);
  const auto label = [&](std::string pattern) {
    for (size_t at = pattern.find('#'); at != std::string::npos; at = pattern.find('#')) {
      pattern[at] = cuts_queries ? 'q' : '_';
    }
    builder.pattern(pattern);
  };
  label("query:b_#_ key:b___ value:b___ ->");
  if (bias) {
    label(c10::str("~", bias_name(builder), ":b_#_ ->"));
  }
  label(is_backward ? c10::str("0:b_#_ out:b_#_ logsumexp:b_#* -> b_#_ +b___ +b___",
                               wants_bias_grad(builder) ? " b_#_" : "")
                    : "-> b_#_ b_#");
  add_heads(builder, is_backward);
  if (is_causal && cuts_queries) {
    builder.holds_start({diagonal, builder.operand("query"), 2});
  }
}

/// `products` is the number of matrix products over [queries, keys] that the kernel makes.
void size_attention(Builder& builder, int products) {
  builder.kernel().flops = 2.0 * products * static_cast<double>(builder.tensor("query").numel()) *
                           static_cast<double>(builder.tensor("key").size(2));
  if (builder.kernel().elements[0].device.is_cpu()) {  // A GPU's kernels read through strides.
    builder.copies_to_contiguous();
  }
}

void attention(Builder& builder) {
  size_attention(builder, 2);
  if (is_plain(builder)) {
    label_attention(builder, /*is_backward=*/false);
  }
  if (builder.flag("is_causal") && kernel_of(builder) != Fused::Flash) {
    // See Note [Tiles of keys].
    for (Kernel::Result& result : builder.kernel().results) {
      result.workspace = result.geometry.bytes() * (result.geometry.rank() == 3 ? 4 : 1);
    }
  }
}

void attention_backward(Builder& builder) {
  size_attention(builder, 5);
  if (is_plain(builder)) {
    label_attention(builder, /*is_backward=*/true);
  }
  Kernel& kernel = builder.kernel();
  for (const char* name : {"query", "key", "value"}) {
    // A tile's gradients. See Note [Tiles of keys].
    const int32_t operand = builder.operand(name);
    kernel.operands[operand].partial_workspace += builder.operand_geometry(operand).bytes();
  }
  if (kernel_of(builder) != Fused::Cpu) {
    const int32_t grad = builder.operand("0");  // They want it laid out as the output is.
    kernel.operands[grad].workspace = builder.operand_geometry(grad).bytes();
    // The kernels sum the gradients in float32, and make those of the keys for each query head.
    const int64_t group =
        builder.tensor("query").size(1) / std::max<int64_t>(builder.tensor("key").size(1), 1);
    for (size_t i = 0; i < kernel.results.size(); ++i) {
      const ir::Geometry& geometry = kernel.results[i].geometry;
      kernel.results[i].workspace =
          geometry.numel() *
          std::max<int64_t>(sizeof(float), i == 1 || i == 2 ? group * geometry.itemsize : 0);
    }
  }
}

/// A tile in which a mask hides all of a query's keys has no true log-sum-exp to be merged by. So
/// the causal mask joins the other.
Returns expand_causal_with_mask(const Call& call) {
  if (!call.flag("is_causal") || !call.has("attn_mask")) {
    return std::nullopt;
  }
  return call.call_with(
      {{"attn_mask", without_future(call.tensor("attn_mask"), call)}, {"is_causal", false}});
}

/// The meta kernel of PyTorch 2.11 gives float log-sum-exps for double operands.
void fix_cpu_attention(const Call& /*call*/, at::Device /*device*/, Stack& returns) {
  const Tensor sums = returns[1].toTensor();
  const auto dtype = at::toOpMathType(returns[0].toTensor().scalar_type());
  returns[1] = at::empty_strided(sums.sizes(), sums.strides(), sums.options().dtype(dtype));
}

// Note [What attention saves]
// Besides its output, a GPU kernel returns log-sum-exps and the state of its generator, whose
// shapes, dtypes and devices vary with the kernel and the version. Only its own backward reads
// them. A recorded call returns the log-sum-exps in one shape for all kernels, and no state.
// A call with dropout returns the key of its draw as the seed. Its offset is then of the dtype
// bool, which is how its backward knows it.

/// Where a kernel returns the state of its generator: two tensors, from here on.
size_t seed_return(const Call& call) { return call.op().schema().returns().size() == 4 ? 2 : 6; }

void fix_gpu_attention(const Call& call, at::Device /*device*/, Stack& returns) {
  if (!is_plain(call)) {
    return;
  }
  std::replace_if(returns.begin() + 1, returns.end(), std::mem_fn(&c10::IValue::isTensor),
                  Tensor());
  if (!call.has("compute_log_sumexp") || call.flag("compute_log_sumexp")) {
    const Tensor output = returns[0].toTensor();
    returns[1] = at::empty(output.sizes().slice(0, 3),
                           output.options().dtype(at::toOpMathType(output.scalar_type())));
  }
}

/// The kernels cannot be tried on a miniature, since they trust what their forward saved.
Stack gpu_attention_backward_shapes(const Call& call) {
  Stack returns{at::empty_like(call.tensor("query")), at::empty_like(call.tensor("key")),
                at::empty_like(call.tensor("value"))};
  if (call.has("grad_input_mask")) {
    const Tensor bias = wants_bias_grad(call) ? call.tensor("attn_bias") : Tensor();
    returns.emplace_back(bias.defined() ? bias.new_empty(bias.sizes()) : Tensor());
  }
  return returns;
}

/// A tile depends on the shapes of one row alone, so that a micro-batch launches no more for it.
ops::DropoutAttention with_dropout(const Call& call, int64_t seed) {
  constexpr int64_t kScoresInTile = 1 << 23;
  constexpr int64_t kLeastQueries = 32;
  const Tensor query = call.tensor("query");
  const Tensor key = call.tensor("key");
  const int64_t fitting = kScoresInTile / std::max<int64_t>(query.size(1) * key.size(2), 1);
  return {.query = query,
          .key = key,
          .value = call.tensor("value"),
          .bias = call.optional_tensor("attn_bias"),
          .seed = seed,
          .rate = call.number("dropout_p"),
          .scale = call.has("scale") ? call.number("scale") : 1 / std::sqrt(query.size(3)),
          .is_causal = call.flag("is_causal"),
          .diagonal = diagonal_of(call),
          .tile = std::min(query.size(2), std::max(fitting, kLeastQueries))};
}

Returns lower_dropout_attention(const Call& call, Tracer& tracer) {
  if (call.number("dropout_p") == 0 || call.flag("return_debug_mask") ||
      call.tensor("query").numel() == 0 || call.tensor("key").numel() == 0 ||
      !draws_by_counter(call, tracer)) {
    return std::nullopt;
  }
  // This call only lends its strides. Nothing reads what it computes.
  Stack returns = call.call_with({{"dropout_p", 0.0}});
  const int64_t seed = take_key(call, call.tensor("query").device());
  returns[0].toTensor().copy_(ops::dropout_attention(with_dropout(call, seed)));
  const KernelScope scope;  // See Note [What attention saves].
  returns[seed_return(call)] = at::scalar_tensor(seed, at::kLong);
  returns[seed_return(call) + 1] = at::empty({0}, at::kBool);
  return returns;
}

Returns lower_dropout_attention_backward(const Call& call, Tracer& /*tracer*/) {
  if (!call.has("philox_offset") || call.tensor("philox_offset").scalar_type() != at::kBool) {
    return std::nullopt;
  }
  const auto [query, key, value, bias] = ops::dropout_attention_backward(
      with_dropout(call, call.tensor("philox_seed").item<int64_t>()), call.tensor("0"),
      wants_bias_grad(call));
  Stack returns{query, key, value, bias};
  returns.resize(call.op().schema().returns().size());
  return returns;
}

void describe_dropout_attention(Builder& builder, bool is_backward) {
  Kernel& kernel = builder.kernel();
  const int32_t query = builder.operand("query");
  builder.pattern("query:b_q_ key:b___ value:b___ ~attn_bias:b_q_ ->");
  builder.pattern(is_backward ? c10::str("grad:b_q_ -> b_q_ +b___ +b___",
                                         wants_bias_grad(builder) ? " b_q_" : "")
                              : "-> b_q_");
  add_heads(builder, is_backward);
  if (builder.flag("is_causal")) {
    builder.holds_start({builder.index("diagonal"), query, 2});
  }
  kernel.slicing.window_argument = builder.index("window");
  kernel.slicing.window_operand = query;
  kernel.slicing.can_widen = false;
  kernel.implementation.takes_any_strides = true;
  size_attention(builder, is_backward ? 5 : 2);

  // A tile has its scores, their weights and a mask, and in backward two more such tensors. If
  // there are several tiles, then their size does not fall with the number of queries.
  const auto& sizes = builder.operand_geometry(query).sizes;
  const int64_t wide = c10::elementSize(partial_dtype(kernel.elements[0].dtype));
  const int64_t tile = builder.integer("tile");
  const int64_t rows = sizes[0] * sizes[1] * tile;
  const int64_t per_score = (is_backward ? 4 : 2) * wide + 2;
  kernel.operands[query].workspace = 0;
  for (const char* name : {"key", "value"}) {
    const ir::Geometry& geometry = builder.operand_geometry(builder.operand(name));
    kernel.operands[builder.operand(name)].workspace =
        geometry.bytes() + (is_backward ? 2 * wide * geometry.numel() : 0);
  }
  kernel.operands[tile < sizes[2] ? builder.operand("key") : query].workspace +=
      rows * (builder.tensor("key").size(2) * per_score + 3 * wide * sizes[3]);
}

}  // namespace

void add_attention(Table& table) {
  table["_scaled_dot_product_flash_attention_for_cpu"] = {
      .describe = attention, .expand = expand_causal_with_mask, .fix_returns = fix_cpu_attention};
  table["_scaled_dot_product_flash_attention_for_cpu_backward"] = {
      .describe = attention_backward, .expand = expand_causal_with_mask};
  for (const std::string kernel : {"flash", "efficient", "cudnn"}) {
    const std::string name = "_scaled_dot_product_" + kernel + "_attention";
    table[name + "."] = {
        .describe = attention, .lower = lower_dropout_attention, .fix_returns = fix_gpu_attention};
    table[name + "_backward."] = {.describe = attention_backward,
                                  .lower = lower_dropout_attention_backward,
                                  .meta = gpu_attention_backward_shapes};
  }
  for (const bool is_backward : {false, true}) {
    table[is_backward ? "dropout_attention_backward" : "dropout_attention"] = {
        .describe = [=](Builder& builder) { describe_dropout_attention(builder, is_backward); },
        .scalars_are_data = true};
  }
}

}  // namespace wholebatch::rules
