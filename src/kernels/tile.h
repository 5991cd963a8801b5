#pragma once

// For the operators whose result depends on where a piece of space lies. These run on any device.

#include <ATen/core/Tensor.h>

#include <span>
#include <tuple>

namespace wholebatch::ops {

/// What a piece has of one dimension.
struct Range {
  int64_t begin = 0;
  int64_t count = 0;
  int64_t length = 0;

  bool is_whole() const { return count == length; }
};

// Between indices into a piece of a plane and into all of it. See Note [Pooling indices].

/// Works in place.
void out_of_piece(const at::Tensor& indices, std::span<const Range> ranges);

/// The gradients and their indices. One that points outside the piece becomes a zero at index 0.
std::tuple<at::Tensor, at::Tensor> into_piece(const at::Tensor& grad, const at::Tensor& indices,
                                              std::span<const Range> ranges);

// Linear interpolation with aligned corners along `dim`, from the rows `from` to the rows `to`.

at::Tensor stretch(const at::Tensor& input, int64_t dim, Range from, Range to);
at::Tensor stretch_backward(const at::Tensor& grad, int64_t dim, Range from, Range to);

}  // namespace wholebatch::ops
