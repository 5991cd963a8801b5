#include "kernels/tile.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>

#include <array>
#include <ranges>

namespace wholebatch::ops {
namespace {

/// For each row of a result, one row of the input and its weight.
struct Tap {
  at::Tensor rows;
  at::Tensor weights;
};

/// Rounds as ATen does on the whole. A row beyond the piece matters only to the halo.
std::array<Tap, 2> linear_taps(const at::Tensor& like, int64_t dim, Range from, Range to) {
  const at::Tensor sources =
      at::arange(to.begin, to.begin + to.count, like.options().dtype(at::kLong))
          .to(at::toOpMathType(like.scalar_type()))
          .mul_(static_cast<double>(from.length - 1) / static_cast<double>(to.length - 1));
  const at::Tensor rows = sources.to(at::kLong).sub_(from.begin);
  std::vector<int64_t> shape(like.dim(), 1);
  shape[dim] = to.count;
  const at::Tensor share = sources.frac().view(shape);
  return {Tap{rows.clamp(0, from.count - 1), share.neg().add_(1).to(like.scalar_type())},
          Tap{rows.add(1).clamp_(0, from.count - 1), share.to(like.scalar_type())}};
}

}  // namespace

// Both convert one dimension at a time. Those inside it have their whole lengths, so a row of it is
// `row` elements, and `outer` counts through the dimensions outside it.

void out_of_piece(const at::Tensor& indices, std::span<const Range> ranges) {
  int64_t row = 1;
  for (const Range& range : ranges | std::views::reverse) {
    if (!range.is_whole() && &range != ranges.data()) {
      const at::Tensor outer = indices.div(range.count * row, "floor");
      indices.add_(outer, (range.length - range.count) * row);
    }
    if (range.begin > 0) {
      indices.add_(range.begin * row);
    }
    row *= range.length;
  }
}

std::tuple<at::Tensor, at::Tensor> into_piece(const at::Tensor& grad, const at::Tensor& indices,
                                              std::span<const Range> ranges) {
  int64_t row = 1;
  for (const Range& range : ranges) {
    row *= range.length;
  }
  at::Tensor inside = indices;
  at::Tensor is_outside;
  for (const Range& range : ranges) {
    row /= range.length;
    if (range.is_whole()) {
      continue;
    }
    inside = inside.sub(range.begin * row);
    at::Tensor outer;
    if (&range != ranges.data()) {
      outer = inside.div(range.length * row, "floor");
      inside.sub_(outer, range.length * row);
    }
    const at::Tensor misses = inside.lt(0).logical_or_(inside.ge(range.count * row));
    is_outside = is_outside.defined() ? is_outside.logical_or_(misses) : misses;
    if (outer.defined()) {
      inside.add_(outer, range.count * row);
    }
  }
  if (!is_outside.defined()) {
    return {grad, indices};
  }
  return {grad.masked_fill(is_outside, 0), inside.masked_fill_(is_outside, 0)};
}

at::Tensor stretch(const at::Tensor& input, int64_t dim, Range from, Range to) {
  const auto [low, high] = linear_taps(input, dim, from, to);
  return input.index_select(dim, low.rows)
      .mul_(low.weights)
      .addcmul_(input.index_select(dim, high.rows), high.weights);
}

at::Tensor stretch_backward(const at::Tensor& grad, int64_t dim, Range from, Range to) {
  std::vector<int64_t> sizes = grad.sizes().vec();
  sizes[dim] = from.count;
  at::Tensor result = grad.new_zeros(sizes);
  for (const Tap& tap : linear_taps(grad, dim, from, to)) {
    result.index_add_(dim, tap.rows, grad.mul(tap.weights));
  }
  return result;
}

}  // namespace wholebatch::ops
