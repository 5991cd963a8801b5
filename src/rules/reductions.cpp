// Operators that reduce dimensions. Those whose partial results do not combine expand to ones whose
// do.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/mm.h>
#include <c10/util/accumulate.h>

#include <cmath>

#include "kernels/ops.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using ir::Combiner;

struct Reduced {
  ir::Shape sizes;
  Builder::Labels labels;
};

Reduced reduce_dims(at::IntArrayRef sizes, const std::vector<int64_t>& dims, bool keepdim) {
  Reduced reduced;
  for (int32_t dim = 0; dim < std::ssize(sizes); ++dim) {
    const bool stays = std::ranges::find(dims, dim) == dims.end();
    if (stays || keepdim) {
      reduced.sizes.push_back(stays ? sizes[dim] : 1);
      reduced.labels.push_back(stays ? dim : Builder::kWhole);
    }
  }
  return reduced;
}

void reduce_in(const c10::OperatorHandle& op, Stack& stack, at::ScalarType dtype) {
  stack[argument_index(op.schema(), "dtype")] = dtype;
  op.callBoxed(stack);
}

/// `combiners` has one for each result, or else none can be split along the reduced dimensions.
Describe reduction(std::vector<Combiner> combiners = {}) {
  return [combiners = std::move(combiners)](Builder& builder) {
    const ir::Geometry& self = builder.operand_geometry(0);
    const Reduced reduced =
        reduce_dims(self.sizes, builder.dims("dim", self.rank()), builder.flag("keepdim"));
    Kernel& kernel = builder.kernel();
    kernel.implementation.takes_any_strides = true;
    builder.label_operand(0, labels_except(self.rank()));
    for (int32_t result = 0; result < std::ssize(kernel.results); ++result) {
      // Some operators read an empty "dim" as no dimensions. Those calls get no rule.
      if (builder.result_geometry(result).sizes == reduced.sizes) {
        const bool combines = combiners.size() == kernel.results.size();
        builder.label_result(result, reduced.labels, combines ? combiners[result] : Combiner::None);
      }
    }
    if (builder.index("dtype") >= 0) {
      const at::ScalarType dtype = kernel.elements[0].dtype;
      const at::ScalarType wide = partial_dtype(dtype);
      builder.copies_to_dtype(dtype);
      kernel.implementation.call_wide = reduce_in;
      if (wide != dtype && kernel.elements[0].device.is_cpu()) {
        kernel.operands[0].partial_workspace =
            self.numel() * static_cast<int64_t>(c10::elementSize(wide));
      }
    }
  };
}

/// A GPU sums many rows through a buffer of up to 140 MB, which a product with ones does not need.
void sum_rows(const c10::OperatorHandle& op, Stack& stack) {
  constexpr int64_t kFewRows = 1024;
  const Call call(op, stack);
  const at::Tensor self = call.tensor("self");
  const std::vector<int64_t> dims = call.dims("dim", self.dim());
  const int64_t rows = c10::multiply_integers(self.sizes().slice(0, dims.size()));
  const at::ScalarType own = self.scalar_type();
  const at::ScalarType dtype = call.has("dtype") ? call["dtype"].toScalarType() : own;
  if (rows < kFewRows || rows > INT32_MAX || !self.is_contiguous() ||
      (dtype != own && dtype != partial_dtype(own))) {
    op.callBoxed(stack);
    return;
  }
  const at::Tensor matrix = self.view({rows, -1});
  const at::Tensor ones = self.new_ones({1, rows});
  const at::Tensor sums =
      own == partial_dtype(own) ? matrix.t().mv(ones[0]) : at::mm(ones, matrix, at::kFloat);
  stack = {sums.to(dtype).view(reduce_dims(self.sizes(), dims, call.flag("keepdim")).sizes)};
}

void sum(Builder& builder) {
  reduction({Combiner::Sum})(builder);
  const at::Tensor self = builder.tensor("self");
  const std::vector<int64_t> dims = builder.dims("dim", self.dim());
  const auto is_leading = [&](int64_t dim) { return dim < std::ssize(dims); };
  Kernel& kernel = builder.kernel();
  if (kernel.elements[0].device.is_cuda() && self.is_floating_point() && self.numel() > 0 &&
      std::ssize(dims) < self.dim() && std::ranges::all_of(dims, is_leading)) {
    kernel.flops = 2.0 * static_cast<double>(self.numel());
    kernel.implementation.substitute = sum_rows;
    kernel.implementation.call_wide = [](const c10::OperatorHandle& op, Stack& stack,
                                         at::ScalarType dtype) {
      stack[argument_index(op.schema(), "dtype")] = dtype;
      sum_rows(op, stack);
    };
  }
}

void moments(Builder& builder) {
  const ir::Geometry& self = builder.operand_geometry(0);
  Builder::Labels labels = reduce_dims(self.sizes, builder["dims"].toIntVector(), false).labels;
  labels.insert(labels.begin(), Builder::kWhole);
  builder.label_operand(0, labels_except(self.rank()));
  builder.label_result(0, labels, Combiner::Moments);
  builder.kernel().operands[0].workspace =
      ops::moments_workspace(builder.tensor("self"), builder["dims"].toIntVector());
  builder.kernel().results[0].workspace = 2 * builder.result_geometry(0).bytes();
}

at::ScalarType result_dtype(const Call& call) {
  return call.has("dtype") ? call["dtype"].toScalarType() : call.tensor("self").scalar_type();
}

/// How many elements make up each of the result's.
int64_t count_of(const at::Tensor& self, const std::vector<int64_t>& dims) {
  int64_t count = self.numel() > 0 ? 1 : 0;
  for (const int64_t dim : dims) {
    count *= self.size(dim);
  }
  return count;
}

Returns expand_mean(const Call& call) {
  const at::Tensor self = call.tensor("self");
  const std::vector<int64_t> dims = call.dims("dim", self.dim());
  const at::ScalarType dtype = result_dtype(call);
  const int64_t count = count_of(self, dims);
  if (c10::isIntegralType(dtype, /*includeBool=*/true) || count < 2) {
    return std::nullopt;
  }
  return Stack{self.sum(dims, call.flag("keepdim"), at::toOpMathType(dtype)).div_(count)};
}

Expansion variance(bool root, bool with_mean) {
  return [=](const Call& call) -> Returns {
    const at::Tensor self = call.tensor("self");
    const std::vector<int64_t> dims = call.dims("dim", self.dim());
    const auto count = static_cast<double>(count_of(self, dims));
    if (!self.is_floating_point() || count < 2) {
      return std::nullopt;
    }
    const ir::Shape sizes = reduce_dims(self.sizes(), dims, call.flag("keepdim")).sizes;
    const at::Tensor moments = ops::moments(self, dims);
    const double correction = call.has("correction") ? call.number("correction") : 1;
    const at::Tensor spread = moments[2].view(sizes).div(std::max(count - correction, 0.0));
    Stack returns{root ? spread.sqrt_() : spread};
    if (with_mean) {
      returns.emplace_back(moments[1].view(sizes));
    }
    return returns;
  };
}

Returns expand_norm(const Call& call) {
  const at::Tensor self = call.tensor("self");
  const std::vector<int64_t> dims = call.dims("dim", self.dim());
  const at::ScalarType dtype = at::toOpMathType(result_dtype(call));
  if (!self.is_floating_point() || count_of(self, dims) < 2) {
    return std::nullopt;
  }
  const bool keepdim = call.flag("keepdim");
  const char* order_name = call.has("ord") ? "ord" : "p";
  const double order = call.has(order_name) ? call.number(order_name) : 2;
  const at::Tensor sizes = order == 2 ? cast(self, dtype) : cast(self, dtype).abs();
  if (std::isinf(order)) {
    return Stack{order > 0 ? sizes.amax(dims, keepdim) : sizes.amin(dims, keepdim)};
  }
  if (order == 0) {
    return Stack{sizes.ne(0).sum(dims, keepdim)};
  }
  return Stack{sizes.pow(order).sum(dims, keepdim).pow_(1 / order)};
}

/// With equal bounds, the range is that of the data.
void histogram(Builder& builder) {
  if (builder.number("min") != builder.number("max")) {
    builder.pattern("self:. -> +_");
  }
  builder.copies_to_contiguous();
}

}  // namespace

void add_reductions(Table& table) {
  table.rule({"sum"}, sum);
  table.rule({"nansum", "count_nonzero"}, reduction({Combiner::Sum}));
  table.rule({"prod"}, reduction({Combiner::Product}));
  table.rule({"amax", "any", "max.", "max.dim"}, reduction({Combiner::Max}));
  table.rule({"amin", "all", "min.", "min.dim"}, reduction({Combiner::Min}));
  table.rule({"aminmax"}, reduction({Combiner::Min, Combiner::Max}));
  table.rule({"logsumexp"}, [](Builder& builder) {
    reduction({Combiner::LogSumExp})(builder);
    builder.kernel().operands[0].workspace += builder.operand_geometry(0).bytes();
  });
  table.rule({"mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "norm", "argmax",
              "argmin", "median", "nanmedian", "mode", "kthvalue"},
             reduction());
  table.rule({"moments"}, moments);
  table.expand({"mean"}, expand_mean);
  table.expand({"var"}, variance(false, false));
  table.expand({"std"}, variance(true, false));
  table.expand({"var_mean"}, variance(false, true));
  table.expand({"std_mean"}, variance(true, true));
  table.expand({"linalg_vector_norm", "norm"}, expand_norm);
  table.lower({"dist", "_is_all_true", "_is_any_true"}, decompose);
  table.rule({"histc"}, histogram);
}

}  // namespace wholebatch::rules
