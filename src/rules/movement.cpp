// Operators that move elements about, and those that work along one dimension.

#include <c10/core/WrapDimMinimal.h>

#include <numeric>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

Describe along(const char* argument) {
  return [argument](Builder& builder) {
    builder.share_all_but(builder.dims(argument, builder.result_geometry(0).rank()),
                          {"self", "grad_output"});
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

/// A slice can be one of the blocks that `cat` joined. Written through a view, it gets the factor
/// that the view has.
Returns expand_slice_backward(const Call& call) {
  const at::Tensor grad = call.tensor("grad_output");
  const std::vector<int64_t> sizes = call["input_sizes"].toIntVector();
  const int64_t dim = call.dims("dim", grad.dim()).at(0);
  if (call.integer("step") != 1 || grad.numel() == 0 || grad.size(dim) == sizes[dim] ||
      std::gcd(grad.size(dim), sizes[dim]) == 1) {
    return std::nullopt;
  }
  const at::Tensor result = grad.new_zeros(sizes);
  result.slice(dim, call.integer("start"), call.integer("end")).copy_(grad);
  return Stack{result};
}

/// As PyTorch has it, except that the zeros are recorded and can be made in pieces.
Returns lower_diagonal_backward(const Call& call, Tracer& /*tracer*/) {
  const at::Tensor grad = call.tensor("grad_output");
  const at::Tensor result = grad.new_zeros(call["input_sizes"].toIntVector());
  result.diagonal(call.integer("offset"), call.integer("dim1"), call.integer("dim2")).copy_(grad);
  return Stack{result};
}

void triangle(Builder& builder) {
  builder.pattern("self:.rc -> .rc");
  builder.copies_to_contiguous();
  const ir::Geometry& self = builder.operand_geometry(0);
  const int32_t diagonal = builder.index("diagonal");
  // Any larger one means the same, and could overflow as it moves.
  builder.kernel().call.arguments[diagonal] =
      std::clamp(builder.integer("diagonal"), -self.numel(), self.numel());
  builder.holds_start({diagonal, 0, self.rank() - 2});
  builder.holds_start({diagonal, 0, self.rank() - 1, -1});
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
  table["slice_backward"] = {.describe = slice_backward, .expand = expand_slice_backward};
  table["unfold_backward"] = {.describe = unfold_backward, .meta = unfold_backward_shapes};
  table.rule({"linalg_cross"}, cross);
  table.rule({"renorm"}, renorm);
  table.rule({"repeat"}, repeat);
  table.rule({"constant_pad_nd"}, constant_pad);
  table.rule({"triu", "tril"}, triangle);
  table.rule({"flip", "roll"}, along("dims"));
  table.rule({"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk", "glu",
              "glu_backward", "_fft_c2c", "_fft_r2c", "_fft_c2r"},
             along("dim"));
  table.lower({"diagonal_backward"}, lower_diagonal_backward);
  // These are a view and a copy. Some of them address their operand's storage, so they could not
  // even run whole on a copy of it.
  table.lower({"select_scatter",   "slice_scatter",
               "diagonal_scatter", "as_strided_scatter",
               "diag_embed",       "rot90",
               "block_diag",       "alias_copy",
               "as_strided_copy",  "diagonal_copy",
               "expand_copy",      "narrow_copy",
               "permute_copy",     "split_with_sizes_copy",
               "squeeze_copy",     "t_copy",
               "transpose_copy",   "unbind_copy",
               "unfold_copy",      "unsqueeze_copy",
               "view_copy"},
              decompose);
}

}  // namespace wholebatch::rules
