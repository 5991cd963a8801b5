// Matrix products and convolutions.

#include <ATen/Context.h>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

/// Whether BLAS can read the last two dimensions where they lie.
bool suits_blas(const ir::Geometry& geometry) {
  const int rank = geometry.rank();
  if (rank < 2) {
    return true;
  }
  const auto leads = [&](int a, int b) {
    return geometry.strides[b] == 1 && geometry.strides[a] >= geometry.sizes[b];
  };
  return leads(rank - 2, rank - 1) || leads(rank - 1, rank - 2);
}

/// The overload of a product that has an `out_dtype` after its tensors. Only CUDA implements it.
std::optional<c10::OperatorHandle> wide_overload(const c10::OperatorHandle& op) {
  return c10::Dispatcher::singleton().findSchema({op.operator_name().name, "dtype"});
}

void multiply_in(const c10::OperatorHandle& op, Stack& stack, at::ScalarType dtype) {
  const c10::OperatorHandle wide = wide_overload(op).value();
  stack.insert(stack.begin() + argument_index(wide.schema(), "out_dtype"), dtype);
  wide.callBoxed(stack);
}

/// The last two operands are the ones multiplied.
Describe product(const char* pattern, Implementation::Accumulate accumulate = nullptr) {
  return [=](Builder& builder) {
    builder.pattern(pattern);
    Kernel& kernel = builder.kernel();
    const auto left = static_cast<int32_t>(kernel.operands.size()) - 2;
    const ir::Shape& sizes = builder.operand_geometry(left).sizes;
    kernel.flops = 2.0 * static_cast<double>(builder.result_geometry(0).numel()) *
                   static_cast<double>(sizes.at(sizes.size() - 1));
    kernel.slicing.addend = left > 0 ? 0 : -1;
    kernel.implementation.accumulate = accumulate;
    kernel.implementation.takes_any_strides = true;
    const Element& element = kernel.elements[0];
    if (element.device.is_cuda() &&
        (element.dtype == at::kHalf || element.dtype == at::kBFloat16) &&
        wide_overload(builder.op())) {
      kernel.implementation.call_wide = multiply_in;
    }
    for (const int32_t operand : {left, left + 1}) {
      if (!suits_blas(builder.operand_geometry(operand))) {
        kernel.operands[operand].workspace = builder.operand_geometry(operand).bytes();
      }
    }
  };
}

void add_mm(const at::Tensor& total, const Stack& arguments) {
  total.addmm_(arguments[0].toTensor(), arguments[1].toTensor());
}

/// A product of three tensors that each lack some dimensions, summed over "sumdim".
void trilinear(Builder& builder) {
  const int64_t rank = builder.tensor("i1").dim() + std::ssize(builder["expand1"].toIntVector());
  const auto without = [&](const char* dims) {
    Builder::Labels labels = labels_except(rank);
    for (const int64_t dim : builder[dims].toIntVector()) {
      std::erase(labels, dim < 0 ? dim + rank : dim);
    }
    return labels;
  };
  for (const auto& [name, expand] :
       {std::pair{"i1", "expand1"}, {"i2", "expand2"}, {"i3", "expand3"}}) {
    const int32_t operand = builder.operand(name);
    builder.label_operand(operand, without(expand));
    builder.kernel().operands[operand].workspace = 2 * builder.operand_geometry(operand).bytes();
  }
  builder.label_result(0, without("sumdim"), ir::Combiner::Sum);
}

/// Distances between all rows of two matrices. The kernels copy and widen both.
Describe distances(const char* pattern) {
  return [pattern](Builder& builder) {
    builder.pattern(pattern);
    for (const char* name : {"x1", "x2"}) {
      const int32_t operand = builder.operand(name);
      builder.kernel().operands[operand].workspace = 3 * builder.operand_geometry(operand).bytes();
    }
  };
}

/// Sets the work and the workspace of `passes` convolutions between `input` and `output`.
void size_convolution(Builder& builder, const ir::Geometry& output, int passes) {
  Kernel& kernel = builder.kernel();
  const int32_t input = builder.operand("input");
  const int32_t weight = builder.operand("weight");
  const ir::Geometry& x = builder.operand_geometry(input);
  const ir::Geometry& w = builder.operand_geometry(weight);
  if (x.numel() == 0 || w.numel() == 0 || output.numel() == 0 || x.rank() < 3 ||
      x.rank() != w.rank()) {
    return;
  }
  const ir::Geometry& positions = builder.flag("transposed") ? x : output;
  const int64_t filter = w.numel() / w.sizes[0];
  kernel.flops =
      2.0 * passes * static_cast<double>(positions.numel()) * static_cast<double>(filter);

  const Element& element = kernel.call.operand_types[input].element;
  const int64_t patches = positions.numel() / positions.sizes[1] * filter * x.itemsize;
  int64_t workspace = x.bytes() + output.bytes();
  int64_t fixed = 2 * w.bytes();
  if (element.device.is_cpu() && (element.dtype == at::kDouble || !at::hasMKLDNN())) {
    workspace += patches;
  } else if (element.device.is_cpu()) {
    // oneDNN works on copies that hold the channels in blocks.
    constexpr int64_t kBlock = 16;
    const auto blocked = [](const ir::Geometry& g) {
      return g.bytes() / g.sizes[1] * ((g.sizes[1] + kBlock - 1) / kBlock * kBlock);
    };
    workspace = blocked(x) + blocked(output);
    // A single small row goes to the kernel that unfolds patches, unless the filter is large.
    constexpr int64_t kSmallRow = 20480;
    if (x.numel() / x.sizes[0] <= kSmallRow && builder.integer("groups") == 1 &&
        (w.rank() == 3 || std::min(w.sizes.back(), w.sizes[w.rank() - 2]) <= 3)) {
      fixed += (builder.has("output_mask") ? 2 : 1) * patches / x.sizes[0];
    }
  }
  kernel.implementation.is_tuned = element.device.is_cuda();
  kernel.operands[input].workspace = workspace;
  kernel.operands[weight].workspace = fixed;
  builder.copies_to_contiguous();
}

void convolution(Builder& builder) {
  if (builder.integer("groups") > 1) {
    builder.pattern("input:n_* -> n_*");
  } else {
    // Double backward swaps batch and channels, so the batch can be any of n, c and o.
    builder.pattern(builder.flag("transposed") ? "input:nc* weight:co* bias:o -> +no*"
                                               : "input:nc* weight:oc* bias:o -> +no*");
    builder.kernel().slicing.addend = builder.has("bias") ? builder.operand("bias") : -1;
  }
  size_convolution(builder, builder.result_geometry(0), 1);
}

void convolution_backward(Builder& builder) {
  builder.pattern("grad_output:n* input:n* -> n* +* +*");
  const auto wanted = builder["output_mask"].toBoolList();
  if (!wanted[1] && !wanted[2]) {
    builder.shape_only("input");
  }
  size_convolution(builder, builder.operand_geometry(0), (wanted[0] ? 1 : 0) + (wanted[1] ? 1 : 0));
  if (wanted[0]) {
    // Measured on oneDNN. One of these copies is the stand-in for the input, made contiguous.
    const int32_t input = builder.operand("input");
    const int64_t copies = std::ranges::max(builder["stride"].toIntVector()) > 1 ? 3 : 2;
    int64_t& workspace = builder.kernel().operands[input].workspace;
    workspace = std::max(workspace, copies * builder.operand_geometry(input).bytes());
  }
}

/// The input's gradient is often recomputed, and the weight's should not come with it.
Returns lower_convolution_backward(const Call& call, Tracer& /*tracer*/) {
  const auto wanted = call["output_mask"].toBoolList();
  if (!wanted[0] || (!wanted[1] && !wanted[2])) {
    return std::nullopt;
  }
  Stack returns = call.call_with({{"output_mask", c10::List<bool>({false, wanted[1], wanted[2]})}});
  returns[0] = call.call_with({{"output_mask", c10::List<bool>({true, false, false})}})[0];
  return returns;
}

}  // namespace

void add_products(Table& table) {
  table.rule({"mm."}, product("self:mk mat2:kn -> +mn", add_mm));
  table.rule({"bmm."}, product("self:bmk mat2:bkn -> +bmn"));
  table.rule({"mv"}, product("self:mk vec:k -> +m"));
  table.rule({"dot", "vdot"}, product("0:k 1:k -> +*"));
  table.rule({"addmm."}, product("~self:mn mat1:mk mat2:kn -> +mn"));
  table.rule({"baddbmm."}, product("~self:bmn batch1:bmk batch2:bkn -> +bmn"));
  table.rule({"addmv"}, product("~self:m mat:mk vec:k -> +m"));
  table.rule({"addbmm"}, product("~self:mn batch1:bmk batch2:bkn -> +mn"));
  table.rule({"addr"}, "~self:mn vec1:m vec2:n -> mn");
  table.rule({"_trilinear"}, trilinear);
  table.rule({"_cdist_forward", "_euclidean_dist"}, distances("~x1:.m_ ~x2:.n_ -> .mn"));
  table.rule({"_cdist_backward"}, distances("0:.mn ~x1:.m_ ~x2:.n_ cdist:.mn -> +.m_"));
  table.rule({"convolution"}, convolution);
  table["convolution_backward"] = {.describe = convolution_backward,
                                   .lower = lower_convolution_backward};
}

}  // namespace wholebatch::rules
