#pragma once

#include "kernels/ops.h"

namespace wholebatch::ops {

/// For each entry, adds row `from` of `table`, times `scales`, to row `to` of a copy of `self`. No
/// tensor with a row for each entry is made.
///
/// The entries are a vector if both indices are given. Otherwise they are a matrix, and the index
/// that is missing is the number of the entry's own row. Entries whose `from` or `to` is the
/// `padding` of that index are passed over, if that is not negative. `self` and `scales` have the
/// dtype in which `table` is summed.
at::Tensor add_lookups(const at::Tensor& self, const OptionalTensor& to, const at::Tensor& table,
                       const OptionalTensor& from, const OptionalTensor& scales,
                       int64_t to_padding = -1, int64_t from_padding = -1);

/// The same in place. Not an operator.
void add_lookups_into(const at::Tensor& total, const OptionalTensor& to, const at::Tensor& table,
                      const OptionalTensor& from, const OptionalTensor& scales, int64_t to_padding,
                      int64_t from_padding);

/// The most bytes of rows that a device other than the CPU takes at once.
inline constexpr int64_t kLookupChunkBytes = int64_t{16} << 20;

}  // namespace wholebatch::ops
