#pragma once

// Lookups in a piece of their table. See Note [Lookups].

#include <ATen/core/Tensor.h>

#include <vector>

namespace wholebatch::ops {

struct Lookup {
  /// One for each of `dims`, which ascend. They have one shape.
  std::vector<at::Tensor> indices;
  std::vector<int64_t> dims;
  /// Where the dimensions of the indices lie among the table's other ones, in what is taken or put.
  int64_t first_entry_dim = 0;
  bool allows_negative = false;
  /// The rows that the piece has, as Slicing::table_argument gives them.
  std::vector<int64_t> table_rows;

  /// Of what is taken from this table, or put into it.
  std::vector<int64_t> entry_sizes(const at::Tensor& table) const;
};

// These pass over the entries that lie outside the piece, and take twice its bytes as workspace.

/// Adds `piece[indices]` to `total`.
void add_taken(const at::Tensor& total, const at::Tensor& piece, const Lookup& lookup);
/// `piece[indices] = values`, or with `adds`, `piece[indices] += values`. The values broadcast.
void put(const at::Tensor& piece, const at::Tensor& values, const Lookup& lookup, bool adds);

}  // namespace wholebatch::ops
