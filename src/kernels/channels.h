#pragma once

// Loops over a CPU tensor whose dimension 1 holds channels.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include "kernels/support.h"

namespace wholebatch::ops {

/// A contiguous tensor as [rows, channels, plane].
struct Planes {
  int64_t rows;
  int64_t channels;
  int64_t plane;

  explicit Planes(const at::Tensor& tensor)
      : rows(tensor.size(0)), channels(tensor.size(1)), plane(tensor.numel() / (rows * channels)) {}

  /// Whether the loops here suit the tensor. ATen's own serve the rest.
  static bool suit(const at::Tensor& tensor) {
    constexpr int64_t kShortestPlane = 4;
    return tensor.is_cpu() && tensor.dim() > 2 && tensor.numel() > 0 && tensor.is_contiguous() &&
           (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble) &&
           Planes(tensor).plane >= kShortestPlane;
  }

  int64_t offset(int64_t row, int64_t channel) const { return (row * channels + channel) * plane; }

  /// Calls `visit(channel)` for each channel, on several threads.
  template <class Visit>
  void for_channels(Visit visit) const {
    at::parallel_for(0, channels, kGrain / (rows * plane) + 1, [&](int64_t begin, int64_t end) {
      for (int64_t channel = begin; channel < end; ++channel) {
        visit(channel);
      }
    });
  }

  /// Calls `visit(offset, channel)` for each plane, on several threads.
  template <class Visit>
  void for_planes(Visit visit) const {
    at::parallel_for(0, rows * channels, kGrain / plane + 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin, channel = begin % channels; index < end; ++index) {
        visit(index * plane, channel);
        channel = channel + 1 == channels ? 0 : channel + 1;
      }
    });
  }
};

}  // namespace wholebatch::ops
