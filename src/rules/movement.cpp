// Operators that move elements about, and those that work along one dimension.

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
  builder.label_result(0, labels_except(rank, {dim}));
  // Along `dim`, the operands are so many blocks of a common size, and so is the result:
  // [B] and [2*B] make [3*B].
  plan::Factor blocks{0, std::vector<plan::Place>(builder.kernel().operands.size()), {{dim, 1}}};
  for (const int32_t operand : builder.operands("tensors")) {
    const plan::Geometry& geometry = builder.operand_geometry(operand);
    if (geometry.sizes == plan::Shape{0}) {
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

void repeat(Builder& builder) {
  const plan::Geometry& self = builder.operand_geometry(0);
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
  table.rule({"slice_backward"}, slice_backward);
  table.rule({"repeat"}, repeat);
  table.rule({"constant_pad_nd"}, constant_pad);
  table.rule({"triu", "tril"}, "self:.__ -> .__");
  table.rule({"flip", "roll"}, along("dims"));
  table.rule(
      {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "cumsum",
       "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk", "glu", "glu_backward"},
      along("dim"));
  table.rule({"_safe_softmax"}, [](Builder& builder) {
    along("dim")(builder);
    // It masks rows of minus infinity by a comparison over the whole input.
    builder.kernel().results[0].workspace = builder.result_geometry(0).numel() * 2;
  });
}

}  // namespace wholebatch::rules
