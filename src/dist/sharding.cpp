#include "dist/sharding.h"

#include "aten/checksum.h"

namespace wholebatch::dist {
namespace {

/// What a process sends in one collective, to all others together.
constexpr int64_t kMostBytes = int64_t{16} << 20;

}  // namespace

Sharding::Sharding(TensorType whole, int64_t dim, int64_t count, int processes)
    : whole_(std::move(whole)), dim_(dim), count_(count) {
  const ir::Shape& sizes = whole_.geometry.sizes;
  TORCH_CHECK(0 <= dim && dim < std::ssize(sizes) && count > 0 && processes % count == 0,
              "wholebatch: a tensor of shape ", at::IntArrayRef(sizes), " cannot have ", count,
              " shards along dimension ", dim, " on ", processes, " processes.");
  for (int64_t other = 0; other < std::ssize(sizes); ++other) {
    (other < dim ? outer_ : inner_) *= other == dim ? 1 : sizes[other];
  }
  length_ = (sizes[dim] + count - 1) / count;
  units_ = outer_ == 1 ? length_ * inner_ : outer_;
  unit_bytes_ = whole_.geometry.itemsize * (outer_ == 1 ? 1 : length_ * inner_);
  const int64_t fitting = kMostBytes / processes / std::max<int64_t>(1, unit_bytes_);
  step_ = std::max<int64_t>(1, std::min(units_, fitting));
}

ir::Shape Sharding::sizes_on(int rank) const {
  ir::Shape sizes = whole_.geometry.sizes;
  sizes[dim_] = std::clamp<int64_t>(sizes[dim_] - rank % count_ * length_, 0, length_);
  return sizes;
}

uint64_t Sharding::hash() const {
  return checksum(c10::str(at::IntArrayRef(whole_.geometry.sizes), whole_.element.dtype,
                           whole_.element.device.type(), dim_, " ", count_));
}

at::Tensor Sharding::portion_of_matrix(const at::Tensor& matrix, int64_t portion) const {
  return matrix.slice(outer_ == 1 ? 1 : 0, portion * step_, (portion + 1) * step_);
}

at::Tensor Sharding::portion_in_whole(const at::Tensor& whole, int rank, int64_t portion) const {
  const int64_t width = length_ * inner_;
  const int64_t begin = rank % count_ * width;
  const at::Tensor matrix = whole.view({outer_, whole.size(dim_) * inner_});
  return portion_of_matrix(matrix.slice(1, begin, begin + width), portion);
}

at::Tensor Sharding::portion_of_shard(const at::Tensor& shard, int64_t portion) const {
  return portion_of_matrix(shard.view({outer_, shard.size(dim_) * inner_}), portion);
}

}  // namespace wholebatch::dist
