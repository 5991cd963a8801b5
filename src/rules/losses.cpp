// Losses. A mean hides its divisor, so each is lowered to terms that know nothing of the batch.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/index.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "aten/internals.h"
#include "kernels/checks.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

constexpr int64_t kNone = at::Reduction::None;
constexpr int64_t kMean = at::Reduction::Mean;
constexpr int64_t kSum = at::Reduction::Sum;

Tensor wide_sum(const Tensor& terms) { return terms.sum(at::toOpMathType(terms.scalar_type())); }

int64_t class_count(const Call& call) {
  const Tensor self = call.tensor("self");
  return self.size(self.dim() > 1 ? 1 : 0);
}

/// Counted from the labels alone, so that the backward pass need not wait for the forward one.
Tensor total_weight(const Call& call) {
  const Tensor self = call.tensor("self");
  const Tensor target = cast(call.tensor("target"), at::kLong);
  const int64_t ignored = call.integer("ignore_index");
  if (!call.has("weight")) {
    return cast(target.ne(ignored).sum(), at::toOpMathType(self.scalar_type()));
  }
  // A label out of range is left for the loss itself to report.
  const Tensor labels = target.clamp(0, self.size(1) - 1).reshape(-1);
  return wide_sum(call.tensor("weight").reshape(-1).index_select(0, labels).masked_fill(
      target.eq(ignored).reshape(-1), 0));
}

Returns lower_nll(const Call& call, Tracer& /*tracer*/) {
  const Tensor self = call.tensor("self");
  if (self.dim() < 2 || self.numel() == 0) {
    return std::nullopt;
  }
  const int64_t reduction = call.integer("reduction");
  const Tensor terms = call.call_with({{"reduction", kNone}})[0].toTensor();
  if (reduction == kNone) {
    return Stack{terms, at::zeros({}, self.options())};
  }
  const Tensor weight = total_weight(call);
  const Tensor loss = reduction == kMean ? wide_sum(terms) / weight : wide_sum(terms);
  return Stack{cast(loss, self.scalar_type()), cast(weight, self.scalar_type())};
}

/// Calls the loss or its backward on a run of classes, and has it ignore the labels of the others.
/// After the schema's arguments come the number of all classes, and the first of these.
template <bool kIsBackward>
void nll_of_some_classes(const c10::OperatorHandle& op, Stack& stack) {
  const int64_t first = torch::jit::pop(stack).toInt();
  const int64_t classes = torch::jit::pop(stack).toInt();
  const Call call(op, stack);
  const int64_t count = class_count(call);
  const int64_t ignored = call.integer("ignore_index");
  if (kIsBackward || count < classes) {  // See Note [Checks of data].
    ops::check_indices(call.tensor("target"), classes, ignored, "Target");
  }
  if (count < classes) {
    const Tensor labels = call.tensor("target").to(at::kLong) - first;
    stack[call.index("target")] =
        labels.masked_fill_(labels.lt(0) | labels.ge(count) | labels.eq(ignored - first), -1);
    stack[call.index("ignore_index")] = -1;
    if (call.has("weight")) {
      stack[call.index("weight")] = call.tensor("weight").reshape(classes).narrow(0, first, count);
    }
  }
  op.callBoxed(stack);
}

void allow_some_classes(Builder& builder, Implementation::Substitute substitute) {
  Kernel& kernel = builder.kernel();
  builder.append_argument(class_count(builder));
  builder.holds_start({builder.append_argument(0), builder.operand("self"), 1});
  kernel.implementation.substitute = substitute;
  kernel.slicing.can_widen = false;  // Only one class has a term.
  const int32_t target = builder.operand("target");
  kernel.operands[target].workspace = 2 * builder.operand_geometry(target).bytes();
}

void nll(Builder& builder) {
  if (builder.integer("reduction") == kNone) {
    builder.pattern("self:nc. target:n. -> +n. +*");
    allow_some_classes(builder, nll_of_some_classes<false>);
  }
  builder.copies_to_contiguous();
}

void nll_backward(Builder& builder) {
  if (builder.tensor("self").dim() > 1) {
    const bool reduced = builder.integer("reduction") != kNone;
    builder.pattern(reduced ? "self:nc. target:n. -> nc."
                            : "grad_output:n. self:nc. target:n. -> nc.");
  }
  builder.shape_only("self");
  allow_some_classes(builder, nll_of_some_classes<true>);
}

Returns lower_loss(const Call& call, Tracer& /*tracer*/) {
  const int64_t reduction = call.integer("reduction");
  if (reduction == kNone) {
    return std::nullopt;
  }
  Stack returns = call.call_with({{"reduction", kNone}});
  const Tensor terms = returns[0].toTensor();
  returns[0] = reduction == kMean ? terms.mean() : terms.sum();
  return returns;
}

Returns mean_as_sum(const Call& call, int64_t terms) {
  if (call.integer("reduction") != kMean) {
    return std::nullopt;
  }
  return call.call_with({{"grad_output", call.tensor("grad_output") / terms}, {"reduction", kSum}});
}

Returns lower_pointwise_loss_backward(const Call& call, Tracer& /*tracer*/) {
  return mean_as_sum(call, call.tensor("self").numel());
}

Returns lower_margin_loss_backward(const Call& call, Tracer& /*tracer*/) {
  const Tensor self = call.tensor("self");
  return mean_as_sum(call, self.dim() == 2 ? self.size(0) : 1);
}

/// A call with no traced operand is not lowered, and a consumer may still want it in pieces.
bool takes_mean(const Call& call) { return call.integer("reduction") == kMean; }

/// `temporaries` is how many tensors like the result the kernel makes on the way.
Describe pointwise_loss(int temporaries) {
  return [temporaries](Builder& builder) {
    if (!takes_mean(builder)) {
      builder.pointwise();
    }
    builder.kernel().results[0].workspace = temporaries * builder.result_geometry(0).bytes();
  };
}

/// `rest` is the pattern, less the gradient, which has a row for each term only with no reduction.
Entry margin_loss_backward(const std::string& rest) {
  const auto describe = [rest](Builder& builder) {
    if (!takes_mean(builder)) {
      builder.pattern((builder.integer("reduction") == kNone ? "grad_output:n " : "") + rest);
    }
    builder.copies_to_contiguous();
  };
  return {.describe = describe, .lower = lower_margin_loss_backward, .meta = like_self};
}

/// The meta kernel gives a single sample's loss a dimension that the kernels do not.
void fix_multilabel(const Call& call, at::Device /*device*/, Stack& returns) {
  if (call.tensor("self").dim() < 2) {
    returns[0] = returns[0].toTensor().new_empty({});
  }
}

// CTC passes its backward a table as wide as the longest target of the micro-batch. That is opaque,
// and recorded with the width of the padded targets.
Stack ctc_shapes(const Call& call) {
  const Tensor scores = call.tensor("log_probs");
  const Tensor targets = call.tensor("targets");
  TORCH_CHECK_NOT_IMPLEMENTED(scores.dim() == 3 && targets.dim() == 2,
                              "the targets are not padded");
  return {scores.new_empty({scores.size(1)}),
          scores.new_empty({scores.size(1), scores.size(0), 2 * targets.size(1) + 1})};
}

void ctc(Builder& builder) {
  builder.pattern("log_probs:_n_ targets:n_ input_lengths:n target_lengths:n -> n n__");
  builder.kernel().results[1].opaque = true;
  builder.copies_to_contiguous();
}

Stack ctc_backward_shapes(const Call& call) {
  return {call.tensor("log_probs").new_empty(call.tensor("log_probs").sizes())};
}

void ctc_backward(Builder& builder) {
  builder.pattern(
      "0:n log_probs:_n_ targets:n_ input_lengths:n target_lengths:n neg_log_likelihood:n "
      "log_alpha:n__ -> _n_");
  const int32_t table = builder.operand("log_alpha");
  builder.kernel().operands[table].workspace = builder.operand_geometry(table).bytes();
  builder.copies_to_contiguous();
}

/// CTC's arguments in the one form that has the batch in all of them.
struct PaddedTargets {
  Tensor targets;
  Tensor input_lengths;
  Tensor target_lengths;
};

/// Nothing if they have that form already, or are faulty.
std::optional<PaddedTargets> pad_targets(const Call& call, Tracer& tracer) {
  const Tensor scores = call.tensor("log_probs");
  const Tensor targets = call.tensor("targets");
  const bool has_lists = !call["target_lengths"].isTensor();
  if (scores.dim() != 3 || scores.is_meta() || targets.numel() == 0 ||
      (targets.dim() != 1 && (targets.dim() != 2 || !has_lists))) {
    return std::nullopt;
  }
  const auto lengths_in = [&](const char* name) {
    if (!has_lists) {
      tracer.give_data(call.tensor(name), call);
    }
    const KernelScope scope;
    return has_lists ? at::tensor(call[name].toIntVector(), at::kLong)
                     : call.tensor(name).to(at::kCPU, at::kLong, false, /*copy=*/true);
  };
  PaddedTargets given{targets, lengths_in("input_lengths"), lengths_in("target_lengths")};
  const Tensor& lengths = given.target_lengths;
  const int64_t rows = scores.size(1);
  if (rows == 0 || !lengths.sizes().equals({rows}) || !given.input_lengths.sizes().equals({rows})) {
    return std::nullopt;
  }
  if (targets.dim() == 2) {
    return given;
  }
  Tensor index;
  {
    const KernelScope scope;
    if (lengths.min().item<int64_t>() < 0 || lengths.sum().item<int64_t>() != targets.numel()) {
      return std::nullopt;
    }
    const Tensor starts = (lengths.cumsum(0) - lengths).unsqueeze(1);
    index = (starts + at::arange(lengths.max().item<int64_t>())).clamp_max(targets.numel() - 1);
  }
  return PaddedTargets{at::index(targets, {index}), given.input_lengths, lengths};
}

Returns lower_ctc(const Call& call, Tracer& tracer) {
  const auto padded = pad_targets(call, tracer);
  if (!padded) {
    return std::nullopt;
  }
  const auto [loss, table] =
      at::_ctc_loss(call.tensor("log_probs"), padded->targets, padded->input_lengths,
                    padded->target_lengths, call.integer("blank"), call.flag("zero_infinity"));
  return Stack{loss, table};
}

Returns lower_ctc_backward(const Call& call, Tracer& tracer) {
  const auto padded = pad_targets(call, tracer);
  if (!padded) {
    return std::nullopt;
  }
  return Stack{at::_ctc_loss_backward(call.tensor("0"), call.tensor("log_probs"), padded->targets,
                                      padded->input_lengths, padded->target_lengths,
                                      call.tensor("neg_log_likelihood"), call.tensor("log_alpha"),
                                      call.integer("blank"), call.flag("zero_infinity"))};
}

/// The kernel works in place on `1 - target`. The meta kernel of PyTorch 2.11 promotes instead.
void fix_logits_loss(const Call& call, at::Device /*device*/, Stack& returns) {
  if (const Tensor target = call.tensor("target"); target.is_floating_point()) {
    returns[0] = returns[0].toTensor().to(target.scalar_type());
  }
}

}  // namespace

void add_losses(Table& table) {
  for (const std::string name : {"nll_loss", "nll_loss2d"}) {
    table[name + "_forward"] = {.describe = nll, .lower = lower_nll};
    table[name + "_backward"] = {.describe = nll_backward};
  }
  for (const std::string name : {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss",
                                 "binary_cross_entropy", "binary_cross_entropy_with_logits"}) {
    const Describe describe =
        pointwise_loss(name.ends_with("logits") || name.starts_with("soft") ? 3 : 0);
    table[name] = {.describe = describe, .lower = lower_loss};
    if (!name.ends_with("logits")) {
      table[name + "_backward"] = {.describe = describe, .lower = lower_pointwise_loss_backward};
    }
  }
  table["binary_cross_entropy_with_logits"].fix_returns = fix_logits_loss;
  table.rule({"multi_margin_loss"}, "self:n_ target:n -> n");
  table.rule({"multilabel_margin_loss_forward"}, "self:n_ target:n_ -> n n_");
  table.lower({"multi_margin_loss", "multilabel_margin_loss_forward"}, lower_loss);
  table["multilabel_margin_loss_forward"].fix_returns = fix_multilabel;
  table["multi_margin_loss_backward"] = margin_loss_backward("self:n_ target:n -> n_");
  table["multilabel_margin_loss_backward"] =
      margin_loss_backward("self:n_ target:n_ is_target:n_ -> n_");
  table["_ctc_loss.Tensor"] = {.describe = ctc, .meta = ctc_shapes};
  table["_ctc_loss_backward.Tensor"] = {.describe = ctc_backward, .meta = ctc_backward_shapes};
  table.lower({"_ctc_loss.", "_ctc_loss.Tensor"}, lower_ctc);
  table.lower({"_ctc_loss_backward.", "_ctc_loss_backward.Tensor"}, lower_ctc_backward);
}

}  // namespace wholebatch::rules
