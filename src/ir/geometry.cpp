#include "ir/geometry.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace wholebatch::ir {
namespace {

/// Dimensions from the innermost to the outermost. Broadcast ones come last.
std::vector<int> memory_order(const Geometry& geometry) {
  std::vector<int> order(geometry.sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  const auto key = [&](int dim) { return static_cast<uint64_t>(geometry.strides[dim] - 1); };
  std::ranges::stable_sort(order, {}, key);
  return order;
}

}  // namespace

Span hull(Span a, Span b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

int64_t Geometry::numel() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

Span Geometry::span() const {
  int64_t extent = 0;
  if (numel() > 0) {
    extent = 1;
    for (int dim = 0; dim < rank(); ++dim) {
      extent += (sizes[dim] - 1) * strides[dim];
    }
  }
  return {offset * itemsize, (offset + extent) * itemsize};
}

bool Geometry::is_dense() const {
  if (is_contiguous()) {
    return true;
  }
  int64_t expected = 1;
  for (const int dim : memory_order(*this)) {
    if (sizes[dim] != 1 && strides[dim] != expected) {
      return false;
    }
    expected *= sizes[dim];
  }
  return true;
}

bool Geometry::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = rank() - 1; dim >= 0; --dim) {
    if (sizes[dim] != 1 && strides[dim] != expected) {
      return numel() == 0;
    }
    expected *= sizes[dim];
  }
  return true;
}

bool Geometry::same_arrangement(const Geometry& other) const {
  if (sizes != other.sizes || itemsize != other.itemsize) {
    return false;
  }
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes[dim] != 1 && strides[dim] != other.strides[dim]) {
      return numel() == 0;
    }
  }
  return true;
}

bool Geometry::rows_are_outermost(Layout layout) const {
  return layout.outer(sizes) == 1 && strides[layout.dim] * sizes[layout.dim] >= numel();
}

Geometry Geometry::densified() const {
  Geometry dense{sizes, strides, 0, itemsize};
  if (!is_dense()) {
    int64_t stride = 1;
    for (const int dim : memory_order(*this)) {
      dense.strides[dim] = stride;
      stride *= sizes[dim];
    }
  }
  return dense;
}

Geometry Geometry::piece(Layout layout, int64_t rows) const {
  Geometry piece = *this;
  piece.sizes[layout.dim] = sizes[layout.dim] / layout.rows * rows;
  // Whatever steps over the entire batch now steps over the micro-batch.
  const int64_t row = strides[layout.dim] * layout.inner;
  if (row > 0) {
    const int64_t batch = row * layout.rows;
    const auto shrink = [&](int64_t step) { return step / batch * row * rows + step % batch; };
    std::ranges::transform(strides, piece.strides.begin(), shrink);
    piece.offset = shrink(offset);
  }
  return piece;
}

Geometry contiguous(Shape sizes, int64_t itemsize) {
  Geometry geometry{std::move(sizes), {}, 0, itemsize};
  geometry.strides.resize(geometry.sizes.size());
  int64_t stride = 1;
  for (int dim = geometry.rank() - 1; dim >= 0; --dim) {
    geometry.strides[dim] = stride;
    stride *= std::max<int64_t>(geometry.sizes[dim], 1);
  }
  return geometry;
}

}  // namespace wholebatch::ir
