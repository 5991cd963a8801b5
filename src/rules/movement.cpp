// Operators that move elements about, and those that work along one dimension.

#include <ATen/ops/arange.h>
#include <c10/core/WrapDimMinimal.h>

#include <numeric>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

Describe along(const char* argument) {
  return [argument](Builder& builder) {
    builder.share_all_but(builder.dims(argument, builder.result_geometry(0).rank()),
                          {"self", "grad_output", "grad", "output"});
    builder.copies_to_contiguous();
  };
}

void cat(Builder& builder) {
  const int rank = builder.result_geometry(0).rank();
  const auto dim = static_cast<int32_t>(builder.dims("dim", rank).at(0));
  builder.kernel().implementation.takes_any_strides = true;
  builder.label_result(0, labels_except(rank, {dim}));
  // Along `dim`, the operands are so many blocks of a common size, and so is the result:
  // [B] and [2*B] make [3*B].
  ir::Factor blocks{0, std::vector<ir::Place>(builder.kernel().operands.size()), {{dim, 1}}};
  for (const int32_t operand : builder.operands("tensors")) {
    const ir::Geometry& geometry = builder.operand_geometry(operand);
    if (geometry.sizes == ir::Shape{0}) {
      continue;  // Such a tensor joins any other.
    }
    builder.label_operand(operand, labels_except(rank, {dim}));
    if (geometry.sizes[dim] > 0) {
      blocks.size = std::gcd(blocks.size, geometry.sizes[dim]);
      blocks.operands[operand] = {dim, 1};
    }
  }
  builder.add_factor(std::move(blocks));
}

/// The result has the dimensions of the operands, and one more at "dim".
void inserts_dim(Builder& builder, std::string_view operands) {
  const int rank = builder.result_geometry(0).rank();
  const int64_t dim = builder.dims("dim", rank).at(0);
  Builder::Labels labels = labels_except(rank, {dim});
  builder.label_result(0, labels);
  labels.erase(labels.begin() + dim);
  for (const int32_t operand : builder.operands(operands)) {
    builder.label_operand(operand, labels);
  }
}

void select_backward(Builder& builder) {
  inserts_dim(builder, "grad_output");
  builder.holds_shape("input_sizes");
}

void slice_backward(Builder& builder) {
  std::vector<int64_t> dims = builder.dims("dim", builder.result_geometry(0).rank());
  if (builder.operand_geometry(0).sizes == builder.result_geometry(0).sizes) {
    dims.clear();  // The slice took everything, and does so of any micro-batch.
  }
  builder.share_all_but(dims, {"grad_output"});
  builder.holds_shape("input_sizes");
}

/// A slice along the batch can be one of the blocks that `cat` joined. Written through a view, it
/// gets the factor that the view has.
Returns lower_slice_backward(const Call& call, Tracer& tracer) {
  const at::Tensor grad = call.tensor("grad_output");
  const std::vector<int64_t> sizes = call["input_sizes"].toIntVector();
  const int64_t dim = call.dims("dim", grad.dim()).at(0);
  std::vector<int64_t> others = call.dims("", grad.dim());
  others.erase(others.begin() + dim);
  if (call.integer("step") != 1 || grad.size(dim) == sizes[dim] ||
      std::gcd(grad.size(dim), sizes[dim]) == 1 || tracer.has_batch_in(grad, others)) {
    return std::nullopt;
  }
  const at::Tensor result = grad.new_zeros(sizes);
  result.slice(dim, call.integer("start"), call.integer("end")).copy_(grad);
  return Stack{result};
}

// No view of a micro-batch holds the diagonal of a batch-by-batch matrix, since that starts in
// another column each time. An index can say which.

bool is_main_diagonal(const Call& call, at::IntArrayRef sizes) {
  return sizes.size() == 2 && sizes[0] == sizes[1] && call.integer("offset") == 0 &&
         call.dims("dim1", 2) != call.dims("dim2", 2);
}

at::Tensor count_along(const at::Tensor& like) {
  return at::arange(like.size(0), like.options().dtype(at::kLong)).unsqueeze(1);
}

Returns lower_diagonal(const Call& call, Tracer& tracer) {
  const at::Tensor self = call.tensor("self");
  if (!is_main_diagonal(call, self.sizes()) || !tracer.has_batch_in(self, {0, 1})) {
    return decompose(call, tracer);
  }
  const at::Tensor rows = tracer.has_batch_in(self, {0}) ? self : self.t();
  return Stack{rows.gather(1, count_along(rows)).squeeze(1)};
}

Returns lower_diagonal_backward(const Call& call, Tracer& tracer) {
  const at::Tensor grad = call.tensor("grad_output");
  const std::vector<int64_t> sizes = call["input_sizes"].toIntVector();
  if (!is_main_diagonal(call, sizes)) {
    return decompose(call, tracer);
  }
  return Stack{grad.new_zeros(sizes).scatter_(1, count_along(grad), grad.unsqueeze(1))};
}

/// The gradient has the windows along "dim", and their elements along one more dimension.
void unfold_backward(Builder& builder) {
  const int rank = builder.result_geometry(0).rank();
  Builder::Labels labels = labels_except(rank, builder.dims("dim", rank));
  builder.label_result(0, labels);
  labels.push_back(Builder::kWhole);
  builder.label_operand(0, labels);
  builder.holds_shape("input_sizes");
}

Stack unfold_backward_shapes(const Call& call) {
  return {call.tensor("0").new_empty(call["input_sizes"].toIntVector())};
}

void cross(Builder& builder) {
  const int rank = builder.result_geometry(0).rank();
  const Builder::Labels labels = labels_except(rank, builder.dims("dim", rank));
  builder.label_operand(0, labels, /*broadcasts=*/true);
  builder.label_operand(1, labels, /*broadcasts=*/true);
  builder.label_result(0, labels);
}

void renorm(Builder& builder) {
  const int rank = builder.result_geometry(0).rank();
  std::vector<int64_t> others = builder.dims("", rank);
  std::erase(others, builder.dims("dim", rank).at(0));
  builder.share_all_but(others, {"self"});
}

void repeat(Builder& builder) {
  const ir::Geometry& self = builder.operand_geometry(0);
  const int added = builder.result_geometry(0).rank() - self.rank();
  for (int32_t dim = 0; dim < self.rank() && builder.result_geometry(0).numel() > 0; ++dim) {
    builder.add_factor({self.sizes[dim], {{dim, 1}}, {{dim + added, 1}}});
  }
}

void constant_pad(Builder& builder) {
  const std::vector<int64_t> pad = builder["pad"].toIntVector();
  std::vector<int64_t> padded;
  for (int64_t i = 0; i < std::ssize(pad); ++i) {
    if (pad[i] != 0) {
      padded.push_back(builder.result_geometry(0).rank() - 1 - i / 2);
    }
  }
  builder.share_all_but(padded, {"self"});
}

}  // namespace

void add_movement(Table& table) {
  table.rule({"cat"}, cat);
  table.rule({"stack"}, [](Builder& builder) { inserts_dim(builder, "tensors"); });
  table.rule({"select_backward"}, select_backward);
  table["slice_backward"] = {.describe = slice_backward, .lower = lower_slice_backward};
  table["unfold_backward"] = {.describe = unfold_backward, .meta = unfold_backward_shapes};
  table.rule({"linalg_cross"}, cross);
  table.rule({"renorm"}, renorm);
  table.rule({"repeat"}, repeat);
  table.rule({"constant_pad_nd"}, constant_pad);
  table.rule({"triu", "tril"}, "self:.__ -> .__");
  table.rule({"flip", "roll"}, along("dims"));
  table.rule({"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data",
              "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk", "glu",
              "glu_backward", "_fft_c2c", "_fft_r2c", "_fft_c2r"},
             along("dim"));
  table.rule({"_safe_softmax"}, [](Builder& builder) {
    along("dim")(builder);
    // It masks rows of minus infinity by a comparison over the whole input.
    builder.kernel().results[0].workspace = builder.result_geometry(0).numel() * 2;
  });
  table.lower({"diagonal_copy"}, lower_diagonal);
  table.lower({"diagonal_backward"}, lower_diagonal_backward);
  // These are a view and a copy. Some of them address their operand's storage, so they could not
  // even run whole on a copy of it.
  table.lower({"select_scatter", "slice_scatter",  "diagonal_scatter", "as_strided_scatter",
               "diag_embed",

               "rot90",          "block_diag",     "alias_copy",       "as_strided_copy",

               "expand_copy",    "narrow_copy",    "permute_copy",     "split_with_sizes_copy",
               "squeeze_copy",   "t_copy",         "transpose_copy",   "unbind_copy",
               "unfold_copy",    "unsqueeze_copy", "view_copy"},
              decompose);
}

}  // namespace wholebatch::rules
