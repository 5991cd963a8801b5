// Factorisations and solvers, which work on each matrix of a batch alone.

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

/// All results start with the dimensions that the first operand has before its matrices.
void label_batches(Builder& builder, int count) {
  const auto leading = [count](int rank) {
    Builder::Labels labels = labels_except(count);
    labels.resize(std::max(rank, count), Builder::kWhole);
    return labels;
  };
  const Kernel& kernel = builder.kernel();
  for (int32_t i = 0; i < std::ssize(kernel.operands); ++i) {
    builder.label_operand(i, leading(builder.operand_geometry(i).rank()));
  }
  for (int32_t i = 0; i < std::ssize(kernel.results); ++i) {
    builder.label_result(i, leading(builder.result_geometry(i).rank()));
  }
}

/// LAPACK works on a copy of each operand.
void copies_operands(Builder& builder) {
  Kernel& kernel = builder.kernel();
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    kernel.operands[i].workspace += kernel.call.operand_types[i].geometry.bytes();
  }
}

void factorisation(Builder& builder) {
  label_batches(builder, std::max(0, builder.operand_geometry(0).rank() - 2));
  copies_operands(builder);
}

/// These can factorise the transpose of a contiguous operand, and their derivatives then count on
/// that. So every micro-batch must be contiguous just if the whole is.
void contiguous_factorisation(Builder& builder) {
  const ir::Geometry& matrices = builder.operand_geometry(0);
  const ir::Geometry& last = builder.operand_geometry(builder.kernel().operands.size() > 1 ? 1 : 0);
  // A right-hand side of another shape is a batch of vectors or one matrix, by its sizes alone.
  const bool is_batched = last.rank() == matrices.rank() ||
                          last.sizes == ir::Shape(matrices.sizes.begin(), matrices.sizes.end() - 1);
  if (matrices.is_contiguous() && is_batched) {
    label_batches(builder, matrices.rank() - 2);
  }
  copies_operands(builder);
}

Describe solver(const char* pattern) {
  return [pattern](Builder& builder) {
    builder.pattern(pattern);
    copies_operands(builder);
  };
}

}  // namespace

void add_linalg(Table& table) {
  table.rule(
      {"linalg_cholesky_ex", "cholesky_inverse", "linalg_inv_ex", "linalg_qr", "_linalg_eigh",
       "_linalg_svd", "linalg_lu", "linalg_lu_factor_ex", "linalg_matrix_exp"},
      factorisation);
  table.rule({"_linalg_det", "_linalg_slogdet", "_linalg_solve_ex"}, contiguous_factorisation);
  table.rule({"linalg_solve_triangular", "cholesky_solve"}, solver("~0:.__ ~1:.__ -> .__"));
  table.rule({"linalg_lu_solve"}, solver("~LU:.__ ~pivots:._ ~B:.__ -> .__"));
}

}  // namespace wholebatch::rules
