#include "record/fusions.h"

#include <ATen/Dispatch.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/empty.h>

#include "kernels/direct.h"
#include "kernels/ops.h"
#include "record/kernels.h"
#include "rules/table.h"

namespace wholebatch::record {
namespace {

using at::Tensor;
using ir::Graph;
using ir::ValueId;
using passes::Fusion;

/// The node that made a value.
struct Maker {
  Maker(const Graph& graph, ValueId id)
      : node(graph.node(graph.value(id).node)),
        kernel(as_kernel(*node.signature)),
        operands(graph.operands(graph.value(id).node)) {}

  bool is(std::string_view name) const {
    return node.kind == ir::Node::Kind::Call && kernel.call.op &&
           kernel.call.op->operator_name().name == name;
  }

  const ir::Node& node;
  const Kernel& kernel;
  std::span<const ValueId> operands;
};

/// Whether the kernel has two operands, and both are arranged as its result is.
bool joins_equals(const Kernel& kernel) {
  return kernel.operands.size() == 2 &&
         std::ranges::all_of(kernel.call.operand_types, [&](const TensorType& type) {
           return type.element == kernel.elements[0] &&
                  type.geometry.same_arrangement(kernel.results[0].geometry);
         });
}

/// Gives a fused kernel the arguments, operands, result and rule of another.
void model_on(const Kernel& model, Kernel& fused) {
  fused.call.arguments = model.call.arguments;
  fused.operands = model.operands;
  fused.call.operand_positions = model.call.operand_positions;
  fused.call.operand_types = model.call.operand_types;
  fused.slicing.start_arguments = model.slicing.start_arguments;
  fused.rule = model.rule;
  fused.results = {model.results[0]};
  fused.results[0].workspace = 0;
  fused.elements = {model.elements[0]};
}

/// x * (bernoulli / divisor), which is how dropout arrives in both directions.
std::optional<Fusion> fuse_dropout(const Graph& graph, const Kernel& multiply, ValueId input,
                                   ValueId mask) {
  enum Argument : uint8_t { Input, Mask, Key, Divisor, Keep, Window };
  const Maker divide(graph, mask);
  if (!divide.is("aten::div_") || divide.operands.size() != 1 ||
      divide.kernel.call.scalar_arguments.size() != 1 || divide.kernel.call.arguments.size() != 2 ||
      !joins_equals(multiply)) {
    return std::nullopt;
  }
  const Maker draw(graph, divide.operands[0]);
  if (!draw.is("wholebatch::draw_")) {
    return std::nullopt;
  }
  const rules::Call drawn(draw.kernel.call.op.value(), draw.kernel.call.arguments);
  if (drawn.integer("distribution") != static_cast<int64_t>(ops::Distribution::Bernoulli) ||
      !draw.kernel.results[0].geometry.same_arrangement(multiply.results[0].geometry)) {
    return std::nullopt;
  }
  const KernelPtr kernel = fused_kernel("dropout", multiply, draw.kernel, [&](Kernel& fused) {
    model_on(multiply, fused);
    fused.operands = {{.reusable = true}, {.shape_only = true}};
    fused.call.arguments = {Tensor(), Tensor(), {}, {}, drawn["a"], drawn["window"]};
    fused.call.scalar_arguments = {Key, Divisor};
    fused.slicing.window_argument = Window;
    fused.implementation.direct = [](const Stack& arguments, at::TensorList results) {
      const c10::IValue& divisor = arguments[Divisor];
      ops::drop(results[0], arguments[Input].toTensor(), arguments[Key].toInt(),
                arguments[Keep].toDouble(),
                (divisor.isTensor() ? divisor.toTensor().item() : divisor.toScalar()).toDouble(),
                arguments[Window].toDimVector());
    };
  });
  return Fusion{kernel, {input, mask}, {draw.node.sources[0], divide.node.sources[0]}};
}

/// Takes the arguments of `nll_loss_backward`, whose "self" now has the log-probabilities.
void cross_entropy_backward(const Stack& arguments, at::TensorList results) {
  enum Argument : uint8_t {
    Grad,
    Self,
    Target,
    Weight,
    Reduction,
    IgnoreIndex,
    TotalWeight,
    Classes,
    FirstClass
  };
  const Tensor& result = results[0];
  const int64_t reduction = arguments[Reduction].toInt();
  const Tensor target = arguments[Target].toTensor().contiguous();
  const Tensor grad = arguments[Grad].toTensor().contiguous();
  const Tensor weight = arguments[Weight].toOptional<Tensor>().value_or(Tensor());
  const Tensor weights = weight.defined() ? weight.contiguous() : weight;
  const Tensor labels = at::empty(target.sizes(), target.options());
  const Tensor label_grads = at::empty(target.sizes(), result.options());
  AT_DISPATCH_FLOATING_TYPES(result.scalar_type(), "cross_entropy_backward", [&] {
    const auto* targets = target.const_data_ptr<int64_t>();
    const auto* grads = grad.const_data_ptr<scalar_t>();
    const auto* scales = weights.defined() ? weights.const_data_ptr<scalar_t>() : nullptr;
    const scalar_t divisor = reduction == at::Reduction::Mean
                                 ? *arguments[TotalWeight].toTensor().const_data_ptr<scalar_t>()
                                 : 1;
    auto* places = labels.mutable_data_ptr<int64_t>();
    auto* out = label_grads.mutable_data_ptr<scalar_t>();
    for (int64_t row = 0; row < target.numel(); ++row) {
      const int64_t label = targets[row];
      places[row] = -1;
      if (label != arguments[IgnoreIndex].toInt()) {
        TORCH_CHECK_INDEX(0 <= label && label < arguments[Classes].toInt(), "Target ", label,
                          " is out of bounds.");
        const int64_t place = label - arguments[FirstClass].toInt();
        places[row] = place < 0 ? result.size(1) : place;
        out[row] = -(grads[reduction == at::Reduction::None ? row : 0] / divisor) *
                   (scales != nullptr ? scales[label] : 1);
      }
    }
  });
  ops::cross_entropy_backward(result, arguments[Self].toTensor().contiguous(), labels, label_grads);
}

/// The backward of log-softmax, of the backward of the negative log-likelihood.
std::optional<Fusion> fuse_cross_entropy(const Graph& graph, const Kernel& backward, ValueId grad,
                                         ValueId log_probabilities) {
  const Maker loss(graph, grad);
  const Kernel& maker = as_kernel(graph.producer(log_probabilities));
  if (backward.implementation.direct == nullptr || !loss.is("aten::nll_loss_backward") ||
      maker.name != "aten::_log_softmax" || maker.implementation.direct == nullptr ||
      backward.results[0].geometry.rank() != 2) {
    return std::nullopt;
  }
  for (size_t i = 0; i < loss.operands.size(); ++i) {
    const bool is_target = i == 2;
    if (loss.kernel.call.operand_types[i].element !=
        (is_target ? Element{at::kLong} : backward.elements[0])) {
      return std::nullopt;
    }
  }
  const KernelPtr kernel =
      fused_kernel("cross_entropy_backward", backward, loss.kernel, [&](Kernel& fused) {
        model_on(loss.kernel, fused);
        fused.operands[1] = {.reusable = true};
        fused.call.operand_types[1] = backward.call.operand_types[1];
        fused.operands[2].workspace = 3 * fused.call.operand_types[2].geometry.bytes();
        fused.implementation.direct = cross_entropy_backward;
      });
  std::vector<ValueId> operands(loss.operands.begin(), loss.operands.end());
  operands[1] = log_probabilities;
  return Fusion{kernel, std::move(operands), loss.node.sources};
}

/// Takes the arguments of `select_backward` or `slice_backward`, and then the other term.
void add_to_slice(const Stack& arguments, at::TensorList results) {
  const Tensor& result = results[0];
  const auto integer = [&](size_t index) { return arguments[index].toInt(); };
  result.copy_(arguments.back().toTensor());
  const bool selects = arguments[0].toTensor().dim() < result.dim();
  (selects ? result.select(integer(2), integer(3))
           : result.slice(integer(2), integer(3), integer(4), integer(5)))
      .add_(arguments[0].toTensor());
}

/// x + the gradient of a slice, as when queries, keys and values were one tensor.
std::optional<Fusion> fuse_slice_sum(const Graph& graph, const Kernel& add, ValueId other,
                                     ValueId spread) {
  const Maker slice(graph, spread);
  if (!slice.is("aten::select_backward") && !slice.is("aten::slice_backward")) {
    return std::nullopt;
  }
  const KernelPtr kernel = fused_kernel("add_to_slice", add, slice.kernel, [&](Kernel& fused) {
    model_on(slice.kernel, fused);
    fused.call.operand_positions.push_back({static_cast<int32_t>(fused.call.arguments.size())});
    fused.call.arguments.emplace_back(Tensor());
    fused.operands.push_back({.reusable = true});
    fused.call.operand_types.push_back(add.result_type(0));
    for (ir::Factor& factor : fused.rule.factors) {
      factor.operands.push_back(factor.results[0]);
    }
    fused.implementation.takes_any_strides = true;
    fused.implementation.direct = add_to_slice;
  });
  return Fusion{kernel, {slice.operands[0], other}, slice.node.sources};
}

/// A lookup that adds into zeros needs only their shape. See Note [Lookups].
std::optional<Fusion> fuse_zeros(const Graph& graph, ir::NodeId id, const Kernel& lookup) {
  const auto operands = graph.operands(id);
  const Maker zeros(graph, operands[0]);
  const std::optional<at::Scalar>& fill = zeros.kernel.implementation.fill;
  if (zeros.node.kind != ir::Node::Kind::Call || !fill || fill->isBoolean() || !fill->equal(0) ||
      lookup.operands[0].shape_only || !lookup.call.operand_types[0].geometry.is_contiguous()) {
    return std::nullopt;
  }
  const KernelPtr kernel = fused_kernel(lookup.name.c_str(), lookup, lookup, [&](Kernel& fused) {
    model_on(lookup, fused);
    fused.call = lookup.call;
    fused.slicing = lookup.slicing;
    fused.implementation = lookup.implementation;
    fused.fixed_workspace = lookup.fixed_workspace;
    fused.accumulates = lookup.accumulates;
    fused.operands[0] = {.shape_only = true};
  });
  return Fusion{kernel, {operands.begin(), operands.end()}, graph.node(id).sources};
}

}  // namespace

std::optional<Fusion> find_fusion(const Graph& graph, const passes::Tracker& tracker,
                                  ir::NodeId id) {
  const Kernel& kernel = as_kernel(*graph.node(id).signature);
  const auto operands = graph.operands(id);
  if (kernel.slicing.addend == 0 && kernel.accumulates) {
    return fuse_zeros(graph, id, kernel);
  }
  if (operands.size() != 2 || kernel.results.size() != 1 || !kernel.call.op) {
    return std::nullopt;
  }
  const std::string_view name = kernel.call.op->operator_name().name;
  if (name == "aten::add" && kernel.linear) {
    // Whole gradients are better left to Note [Totals], where the step is cut at all.
    const ir::Layout split = tracker.track(operands[0]).split();
    if (split != tracker.track(operands[1]).split() || (!split && !graph.marks().empty())) {
      return std::nullopt;
    }
    const auto fused = fuse_slice_sum(graph, kernel, operands[0], operands[1]);
    return fused ? fused : fuse_slice_sum(graph, kernel, operands[1], operands[0]);
  }
  if (name == "aten::_log_softmax_backward_data") {
    return fuse_cross_entropy(graph, kernel, operands[0], operands[1]);
  }
  if ((name == "aten::mul" || name == "aten::mul_") && rules::has_loops(kernel.elements[0])) {
    return fuse_dropout(graph, kernel, operands[0], operands[1]);
  }
  return std::nullopt;
}

}  // namespace wholebatch::record
