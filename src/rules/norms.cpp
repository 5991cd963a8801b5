// Normalisation layers. Batch norm reduces over the batch and then uses the result on every row,
// so it is lowered to those two halves. The other norms expand to such halves.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "kernels/ops.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

void layer_norm(Builder& builder, std::string pattern) {
  const std::string row = "." + std::string(builder["normalized_shape"].toIntVector().size(), '_');
  for (size_t at = pattern.find('#'); at != std::string::npos; at = pattern.find('#')) {
    pattern.replace(at, 1, row);
  }
  builder.pattern(pattern);
  builder.copies_to_contiguous();
}

Describe group_norm(const char* pattern) {
  return [pattern](Builder& builder) {
    builder.pattern(pattern);
    builder.holds_size("N", "input", 0);
    builder.copies_to_contiguous();
  };
}

/// The CPU keeps statistics in the dtype of the parameters, and the meta kernels in float32.
void fix_statistics(const Call& call, at::Device device, Stack& returns) {
  if (!device.is_cpu()) {
    return;
  }
  const char* like = call.has("weight") ? "weight" : (call.has("bias") ? "bias" : "input");
  for (const size_t i : {1, 2}) {
    const Tensor statistic = returns[i].toTensor();
    returns[i] = at::empty(statistic.sizes(), statistic.options().dtype(call.tensor(like).dtype()));
  }
}

/// Also of a tensor that is undefined, or that has these sizes and needs no view.
Tensor view_as(const Tensor& tensor, at::IntArrayRef sizes) {
  return !tensor.defined() || tensor.sizes() == sizes ? tensor : tensor.view(sizes);
}

/// A layer or group norm, with its tensors shaped so that they broadcast against the input.
struct Norm {
  Tensor input;
  ops::OptionalTensor weight;
  ops::OptionalTensor bias;
  /// The dimensions from this one on share a mean.
  int64_t first_dim = 0;
  /// The dimensions that the parameters lack.
  std::vector<int64_t> shared_dims;

  std::vector<int64_t> dims() const {
    std::vector<int64_t> dims(input.dim() - first_dim);
    std::iota(dims.begin(), dims.end(), first_dim);
    return dims;
  }

  Tensor shaped(const Tensor& statistic) const {
    std::vector<int64_t> sizes = input.sizes().slice(0, first_dim).vec();
    sizes.resize(input.dim(), 1);
    return view_as(statistic, sizes);
  }

  /// The output, the mean and the inverse deviation.
  std::array<Tensor, 3> forward(double eps) const {
    const auto [mean, rstd] = ops::batch_norm_statistics(ops::moments(input, dims()), eps,
                                                         at::toOpMathType(input.scalar_type()));
    return {ops::normalise(input, shaped(mean), shaped(rstd), weight, bias), mean, rstd};
  }

  /// The gradients of the input, the weight and the bias, as far as they are wanted.
  std::array<Tensor, 3> backward(const Call& call, const Tensor& grad) const {
    const Tensor mean = shaped(call.tensor("mean"));
    const Tensor rstd = shaped(call.tensor("rstd"));
    const auto wanted = call["output_mask"].toBoolList();
    std::array<Tensor, 3> grads;
    if (wanted[0]) {
      const auto [along, sum] = ops::normalise_sums(grad, input, mean, rstd, weight, dims());
      grads[0] = ops::normalise_input_grad(grad, input, mean, rstd, weight, along, sum,
                                           input.numel() / mean.numel());
    }
    if (wanted[1] || wanted[2]) {
      std::tie(grads[1], grads[2]) = ops::normalise_sums(grad, input, mean, rstd, {}, shared_dims);
    }
    return grads;
  }
};

bool can_expand(const Call& call) {
  return call.tensor("input").is_floating_point() && call.tensor("input").numel() > 1;
}

Norm as_layer_norm(const Call& call) {
  Norm norm{call.tensor("input"), call.optional_tensor("weight"), call.optional_tensor("bias")};
  norm.first_dim = norm.input.dim() - std::ssize(call["normalized_shape"].toIntVector());
  norm.shared_dims = call.dims("", norm.first_dim);
  return norm;
}

Returns expand_layer_norm(const Call& call) {
  if (!can_expand(call)) {
    return std::nullopt;
  }
  const Norm norm = as_layer_norm(call);
  const auto [output, mean, rstd] = norm.forward(call.number("eps"));
  return Stack{output, norm.shaped(mean), norm.shaped(rstd)};
}

Returns expand_layer_norm_backward(const Call& call) {
  if (!can_expand(call)) {
    return std::nullopt;
  }
  const auto [input, weight, bias] = as_layer_norm(call).backward(call, call.tensor("grad_out"));
  const std::vector<int64_t> shape = call["normalized_shape"].toIntVector();
  return Stack{input, view_as(weight, shape), view_as(bias, shape)};
}

/// [N, C, ...] as [N, groups, C / groups, ...].
Norm as_group_norm(const Call& call) {
  const int64_t groups = call.integer("group");
  Norm norm{.input = call.tensor("input").unflatten(1, {groups, -1}), .first_dim = 2};
  std::vector<int64_t> sizes{groups, -1};
  sizes.resize(norm.input.dim() - 1, 1);
  const auto parameter = [&](const char* name) {
    return call.has(name) ? std::optional(call.tensor(name).view(sizes)) : std::nullopt;
  };
  norm.weight = parameter("weight");
  norm.bias = parameter("bias");
  norm.shared_dims = call.dims("", norm.input.dim());
  norm.shared_dims.erase(norm.shared_dims.begin() + 1, norm.shared_dims.begin() + 3);
  return norm;
}

Returns expand_group_norm(const Call& call) {
  if (!can_expand(call)) {
    return std::nullopt;
  }
  const auto [output, mean, rstd] = as_group_norm(call).forward(call.number("eps"));
  return Stack{output.view(call.tensor("input").sizes()), mean, rstd};
}

Returns expand_group_norm_backward(const Call& call) {
  if (!can_expand(call)) {
    return std::nullopt;
  }
  const Norm norm = as_group_norm(call);
  const auto [input, weight, bias] =
      norm.backward(call, call.tensor("grad_out").view(norm.input.sizes()));
  const int64_t channels = call.integer("C");
  return Stack{view_as(input, call.tensor("input").sizes()), view_as(weight, channels),
               view_as(bias, channels)};
}

void normalise(Builder& builder) {
  builder.pointwise();
  builder.makes_temporaries("input", 0);
}

void normalise_sums(Builder& builder) {
  const int rank = builder.tensor("input").dim();
  const Builder::Labels labels = labels_except(rank);
  for (int32_t i = 0; i < std::ssize(builder.kernel().operands); ++i) {
    builder.label_operand(i, {labels.end() - builder.operand_geometry(i).rank(), labels.end()},
                          /*broadcasts=*/true);
  }
  for (const int32_t result : {0, 1}) {
    builder.label_result(result, labels_except(rank, builder["dims"].toIntVector()),
                         ir::Combiner::Sum);
    builder.kernel().results[result].workspace = builder.result_geometry(result).bytes();
  }
  builder.kernel().implementation.takes_any_strides = true;
  builder.makes_temporaries("input", builder.has("weight") ? 3 : 2);
}

/// Whether the call is well formed. Otherwise PyTorch's own kernel is left to say what is wrong.
bool can_lower(const Call& call, bool training) {
  const Tensor input = call.tensor("input");
  if (input.dim() < 2 || input.numel() == 0 || !input.is_floating_point() ||
      call.has("running_mean") != call.has("running_var") ||
      (!training && !call.has("running_mean"))) {
    return false;
  }
  return std::ranges::all_of(
      std::array{"weight", "bias", "running_mean", "running_var"}, [&](const char* name) {
        if (!call.has(name)) {
          return true;
        }
        const Tensor vector = call.tensor(name);
        return vector.dim() == 1 && vector.size(0) == input.size(1) &&
               vector.device() == input.device() &&
               at::toOpMathType(vector.scalar_type()) == at::toOpMathType(input.scalar_type());
      });
}

/// The dtype in which PyTorch's kernels return statistics and the gradients of parameters.
at::ScalarType parameter_dtype(const Call& call) {
  for (const char* name : {"weight", "running_mean"}) {
    if (call.has(name)) {
      return call.tensor(name).scalar_type();
    }
  }
  return call.tensor("input").scalar_type();
}

/// The CPU's kernels return either format of images, and no other order of dimensions.
Tensor in_format_of(const Tensor& input, const Tensor& result) {
  if (!input.is_cpu() || !result.defined()) {
    return result;
  }
  // With sizes of 1, a tensor can have a format that its strides do not suggest.
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast,
                            at::MemoryFormat::ChannelsLast3d}) {
    if (input.is_contiguous(format)) {
      return result.contiguous(format);
    }
  }
  return result.contiguous(input.suggest_memory_format());
}

std::tuple<Tensor, Tensor> running_statistics(const Call& call, double eps, at::ScalarType dtype) {
  return {cast(call.tensor("running_mean"), dtype),
          (cast(call.tensor("running_var"), dtype) + eps).rsqrt()};
}

Returns batch_norm(const Call& call, double momentum, double eps) {
  const bool training = call.flag("training");
  if (!can_lower(call, training)) {
    return std::nullopt;
  }
  const Tensor input = call.tensor("input");
  const at::ScalarType dtype = at::toOpMathType(input.scalar_type());
  Tensor mean;
  Tensor invstd;
  if (training) {
    std::vector<int64_t> dims = call.dims("", input.dim());
    dims.erase(dims.begin() + 1);
    const Tensor moments = ops::moments(input, dims);
    std::tie(mean, invstd) = ops::batch_norm_statistics(moments, eps, dtype);
    if (call.has("running_mean")) {
      ops::batch_norm_track(call.tensor("running_mean"), call.tensor("running_var"), moments,
                            momentum);
    }
  } else {
    std::tie(mean, invstd) = running_statistics(call, eps, dtype);
  }
  const Tensor output =
      in_format_of(input, ops::batch_norm_apply(input, mean, invstd, call.optional_tensor("weight"),
                                                call.optional_tensor("bias")));
  if (!training) {
    const auto options = input.options().dtype(parameter_dtype(call));
    return Stack{output, at::empty({0}, options), at::empty({0}, options)};
  }
  const at::ScalarType saved = input.is_cpu() ? parameter_dtype(call) : dtype;
  return Stack{output, cast(mean, saved), cast(invstd, saved)};
}

/// `saved` names the arguments that hold the mean and the inverse deviation of training.
Returns batch_norm_backward(const Call& call, const Tensor& grad, std::array<const char*, 2> saved,
                            bool training, double eps, std::array<bool, 3> wanted) {
  if (!can_lower(call, training) || (training && !call.has(saved[0]))) {
    return std::nullopt;
  }
  const Tensor input = call.tensor("input");
  const at::ScalarType dtype = at::toOpMathType(input.scalar_type());
  const auto weight = call.optional_tensor("weight");
  const auto [mean, invstd] =
      training ? std::tuple(cast(call.tensor(saved[0]), dtype), cast(call.tensor(saved[1]), dtype))
               : running_statistics(call, eps, dtype);
  const auto [weight_sum, bias_sum] = ops::batch_norm_sums(grad, input, mean, invstd);
  Tensor input_grad;
  if (wanted[0] && training) {
    input_grad = ops::batch_norm_input_grad(grad, input, mean, invstd, weight, weight_sum, bias_sum,
                                            input.numel() / input.size(1));
  } else if (wanted[0]) {
    input_grad = ops::batch_norm_apply(grad, at::zeros_like(mean), invstd, weight, std::nullopt);
  }
  return Stack{in_format_of(input, input_grad),
               wanted[1] ? cast(weight_sum, parameter_dtype(call)) : Tensor(),
               wanted[2] ? cast(bias_sum, parameter_dtype(call)) : Tensor()};
}

Returns lower_native(const Call& call, Tracer& /*tracer*/) {
  return batch_norm(call, call.number("momentum"), call.number("eps"));
}

Returns lower_native_backward(const Call& call, Tracer& /*tracer*/) {
  const auto wanted = call["output_mask"].toBoolList();
  return batch_norm_backward(call, call.tensor("grad_out"), {"save_mean", "save_invstd"},
                             call.flag("train"), call.number("eps"),
                             {wanted[0], wanted[1], wanted[2]});
}

Returns lower_miopen(const Call& call, Tracer& /*tracer*/) {
  return batch_norm(call, call.number("exponential_average_factor"), call.number("epsilon"));
}

Returns lower_cudnn(const Call& call, Tracer& tracer) {
  Returns returns = lower_miopen(call, tracer);
  if (returns) {
    returns->emplace_back(at::empty({0}, call.tensor("input").options().dtype(at::kByte)));
  }
  return returns;
}

/// cuDNN's and MIOpen's "save_var" holds the inverse deviation.
Returns lower_cudnn_backward(const Call& call, Tracer& /*tracer*/) {
  return batch_norm_backward(call, call.tensor("grad_output"), {"save_mean", "save_var"}, true,
                             call.number("epsilon"), {true, true, true});
}

/// The forward is a composite, and is taken apart as such.
Returns lower_rms_backward(const Call& call, Tracer& /*tracer*/) {
  const Tensor input = call.tensor("input");
  const std::vector<int64_t> shape = call["normalized_shape"].toIntVector();
  std::vector<int64_t> dims = call.dims("", input.dim());
  dims.erase(dims.begin(), dims.end() - std::ssize(shape));
  const auto weight = call.optional_tensor("weight");
  const auto wanted = call["output_mask"].toBoolList();

  const Tensor rstd = call.tensor("rstd");
  const Tensor grad = cast(call.tensor("grad_out"), at::toOpMathType(input.scalar_type()));
  const Tensor normalised = input * rstd;
  Stack returns(2, Tensor());
  if (wanted[0]) {
    const Tensor scaled = weight ? grad * *weight : grad;
    const Tensor along = (scaled * normalised).mean(dims, /*keepdim=*/true);
    returns[0] = cast((scaled - normalised * along) * rstd, input.scalar_type());
  }
  if (wanted[1] && weight) {
    returns[1] = cast((grad * normalised).sum_to_size(shape), weight->scalar_type());
  }
  return returns;
}

/// Outside its fast loops, a batch norm kernel makes one temporary like its input.
Describe batch_norm_half(const char* pattern, bool returns_temporary) {
  return [=](Builder& builder) {
    builder.pattern(pattern);
    const int32_t input = builder.operand("input");
    const ir::Geometry& geometry = builder.operand_geometry(input);
    const bool widens = geometry.itemsize < static_cast<int64_t>(sizeof(float));
    if (!ops::has_aten_halves(builder.tensor("input").device()) && (widens || !returns_temporary)) {
      builder.kernel().operands[input].workspace = geometry.bytes() * (widens ? 4 : 1);
    }
    builder.copies_to_contiguous();
  };
}

}  // namespace

void add_norms(Table& table) {
  table["native_layer_norm"] = {
      .describe = [](Builder& builder) { layer_norm(builder, "input:# -> # # #"); },
      .fix_returns = fix_statistics};
  table.rule({"native_layer_norm_backward"}, [](Builder& builder) {
    layer_norm(builder, "grad_out:# input:# mean:# rstd:# -> # +* +*");
  });
  table["native_group_norm"] = {.describe = group_norm("input:n* -> n* n_ n_"),
                                .fix_returns = fix_statistics};
  table.rule({"native_group_norm_backward"},
             group_norm("grad_out:n* input:n* mean:n_ rstd:n_ -> n* +_ +_"));
  table.expand({"native_layer_norm"}, expand_layer_norm);
  table.expand({"native_layer_norm_backward"}, expand_layer_norm_backward);
  table.expand({"native_group_norm"}, expand_group_norm);
  table.expand({"native_group_norm_backward"}, expand_group_norm_backward);
  table.rule({"normalise", "normalise_input_grad"}, normalise);
  table.rule({"normalise_sums"}, normalise_sums);

  table.lower({"native_batch_norm", "_native_batch_norm_legit"}, lower_native);
  table.lower({"native_batch_norm_backward"}, lower_native_backward);
  table.lower({"cudnn_batch_norm"}, lower_cudnn);
  table.lower({"miopen_batch_norm"}, lower_miopen);
  table.lower({"cudnn_batch_norm_backward", "miopen_batch_norm_backward"}, lower_cudnn_backward);
  table.lower({"_fused_rms_norm_backward"}, lower_rms_backward);
  for (const char* name :
       {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats",
        "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}) {
    table[name].hidden_writes = {"running_mean", "running_var"};
  }

  // Instance norm puts the batch among the channels, so those are a factor too.
  table.rule({"batch_norm_statistics"}, "moments:_. -> . .");
  table.rule({"batch_norm_track"}, [](Builder& builder) {
    builder.pattern("running_mean:c running_var:c moments:_c ->");
    builder.label_result(0, {'c'});
    builder.label_result(1, {'c'});
  });
  table.rule({"batch_norm_apply"},
             batch_norm_half("input:nc. mean:c invstd:c weight:c bias:c -> nc.", true));
  table.rule({"batch_norm_sums"},
             batch_norm_half("grad:nc. input:nc. mean:c invstd:c -> +c +c", false));
  table.rule(
      {"batch_norm_input_grad"},
      batch_norm_half("grad:nc. input:nc. mean:c invstd:c weight:c weight_sum:c bias_sum:c -> nc.",
                      true));
}

}  // namespace wholebatch::rules
