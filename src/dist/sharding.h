#pragma once

// How a tensor is divided among processes, and in which portions its shards travel.

#include <ATen/core/Tensor.h>

#include "aten/tensor_type.h"

namespace wholebatch::dist {

/// The shards are as `chunk` makes them, so the last may be short or empty. Rank `r` has shard
/// `r % count`, and each run of `count` ranks has the whole tensor.
class Sharding {
 public:
  /// `whole` is contiguous, and has the dtype in which it travels.
  Sharding(TensorType whole, int64_t dim, int64_t count, int processes);

  const TensorType& whole() const { return whole_; }
  ir::Shape sizes_on(int rank) const;
  bool are_in_one_run(int rank, int other) const { return rank / count_ == other / count_; }
  uint64_t hash() const;

  int64_t portions() const { return (units_ + step_ - 1) / step_; }
  int64_t most_portion_bytes() const { return step_ * unit_bytes_; }
  /// A portion of this rank's shard, as a view of the whole tensor. It may be empty.
  at::Tensor portion_in_whole(const at::Tensor& whole, int rank, int64_t portion) const;
  /// The same as a view of the contiguous shard.
  at::Tensor portion_of_shard(const at::Tensor& shard, int64_t portion) const;

 private:
  at::Tensor portion_of_matrix(const at::Tensor& matrix, int64_t portion) const;

  TensorType whole_;
  int64_t dim_;
  int64_t count_;
  /// A shard is a matrix of `outer_` rows, with up to `length_ * inner_` columns.
  int64_t outer_ = 1;
  int64_t length_ = 0;
  int64_t inner_ = 1;
  /// A portion has `step_` units: rows, or the elements of the only row.
  int64_t units_ = 0;
  int64_t unit_bytes_ = 0;
  int64_t step_ = 1;
};

}  // namespace wholebatch::dist
