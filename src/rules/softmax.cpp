// Softmax in its three forms. Along its own dimension it expands to a barrier and its application.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "kernels/ops.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;
using ops::Softmax;

void softmax(Builder& builder) {
  builder.share_all_but(builder.dims("dim", builder.result_geometry(0).rank()),
                        {"self", "grad_output", "output"});
  builder.copies_to_contiguous();
}

void safe_softmax(Builder& builder) {
  softmax(builder);
  // It masks rows of minus infinity by a comparison over the whole input.
  builder.kernel().results[0].workspace = builder.result_geometry(0).numel() * 2;
}

void softmax_backward(Builder& builder) {
  softmax(builder);
  if (builder.kernel().elements[0].device.is_cuda()) {
    builder.kernel().results[0].workspace = builder.operand_geometry(0).numel() *
                                            builder.operand_geometry(0).itemsize;  // grad * output
  }
}

void exponentials(Builder& builder) {
  const int rank = builder.operand_geometry(0).rank();
  Builder::Labels labels = labels_except(rank, {builder.integer("dim")});
  labels.insert(labels.begin(), Builder::kWhole);
  builder.label_operand(0, labels_except(rank));
  builder.label_result(0, labels, ir::Combiner::Exponentials);
  builder.kernel().implementation.takes_any_strides = true;
  builder.makes_temporaries("self", 1);
  builder.kernel().results[0].workspace = 3 * builder.result_geometry(0).bytes();
}

void apply_softmax(Builder& builder) {
  builder.pattern("self:. ~exponentials:_. -> .");
  builder.kernel().implementation.takes_any_strides = true;
  builder.makes_temporaries("self", 0);
  builder.kernel().operands[1].workspace = 2 * builder.operand_geometry(1).bytes();
}

bool has_rows(const Tensor& tensor, const Call& call) {
  return tensor.is_floating_point() && tensor.numel() > 1 && tensor.size(call.integer("dim")) > 1;
}

Expansion expand_softmax(Softmax kind) {
  return [kind](const Call& call) -> Returns {
    Tensor self = call.tensor("self");
    self = call.has("dtype") ? cast(self, call["dtype"].toScalarType()) : self;
    if (!has_rows(self, call)) {
      return std::nullopt;
    }
    const Tensor statistic = ops::exponentials(self, call.dims("dim", self.dim())[0]);
    return Stack{ops::apply_softmax(self, statistic, kind)};
  };
}

Expansion expand_softmax_backward(Softmax kind) {
  return [kind](const Call& call) -> Returns {
    const Tensor given = call.tensor("grad_output");
    if (!has_rows(given, call) || given.sizes() != call.tensor("output").sizes()) {
      return std::nullopt;
    }
    const at::ScalarType dtype = at::toOpMathType(given.scalar_type());
    const Tensor grad = cast(given, dtype);
    const Tensor output = cast(call.tensor("output"), dtype);
    const auto total = [&](const Tensor& terms) {
      return terms.sum(call.integer("dim"), /*keepdim=*/true);
    };
    return Stack{kind == Softmax::Log ? grad - output.exp() * total(grad)
                                      : (grad - total(grad * output)) * output};
  };
}

}  // namespace

void add_softmax(Table& table) {
  table["_softmax"] = {.describe = softmax, .expand = expand_softmax(Softmax::Plain)};
  table["_log_softmax"] = {.describe = softmax, .expand = expand_softmax(Softmax::Log)};
  table["_safe_softmax"] = {.describe = safe_softmax, .expand = expand_softmax(Softmax::Safe)};
  table["_softmax_backward_data"] = {.describe = softmax_backward,
                                     .expand = expand_softmax_backward(Softmax::Plain)};
  table["_log_softmax_backward_data"] = {.describe = softmax,
                                         .expand = expand_softmax_backward(Softmax::Log)};
  table.rule({"exponentials"}, exponentials);
  table.rule({"apply_softmax"}, apply_softmax);
}

}  // namespace wholebatch::rules
