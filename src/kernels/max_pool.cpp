// Max pooling without branches. ATen's loop for this layout guesses wrong at every other element.

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include <cmath>
#include <limits>
#include <vector>

#include "kernels/direct.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

/// For each tap of the window, the place in a plane that each output reads. A window that reaches
/// into the padding repeats its last place instead, which does not change the winner.
std::vector<int32_t> find_taps(at::IntArrayRef in, at::IntArrayRef out, Window rows,
                               Window columns) {
  const int64_t outputs = out[0] * out[1];
  std::vector<int32_t> taps(rows.size * columns.size * outputs);
  std::vector<int32_t> inside;
  for (int64_t output = 0; output < outputs; ++output) {
    inside.clear();
    for (int64_t i = 0; i < rows.size; ++i) {
      const int64_t y = output / out[1] * rows.stride - rows.padding + i;
      for (int64_t j = 0; j < columns.size; ++j) {
        const int64_t x = output % out[1] * columns.stride - columns.padding + j;
        if (0 <= y && y < in[0] && 0 <= x && x < in[1]) {
          inside.push_back(static_cast<int32_t>(y * in[1] + x));
        }
      }
    }
    for (int64_t tap = 0; tap < rows.size * columns.size; ++tap) {
      taps[tap * outputs + output] = inside.at(std::min(tap, std::ssize(inside) - 1));
    }
  }
  return taps;
}

template <class T>
WHOLEBATCH_VECTORISED void pool_plane(T* values, int64_t* indices, const T* plane,
                                      const int32_t* taps, int64_t tap_count, int64_t outputs) {
#pragma omp simd
  for (int64_t i = 0; i < outputs; ++i) {
    values[i] = plane[taps[i]];
    indices[i] = taps[i];
  }
  for (const int32_t* tap = taps + outputs; tap < taps + tap_count * outputs; tap += outputs) {
#pragma omp simd
    for (int64_t i = 0; i < outputs; ++i) {
      const T value = plane[tap[i]];
      const T best = values[i];
      const int64_t index = indices[i];
      const bool wins = (value > best) | std::isnan(value);
      values[i] = wins ? value : best;
      indices[i] = wins ? int64_t{tap[i]} : index;
    }
  }
}

}  // namespace

void max_pool(const at::Tensor& result, const at::Tensor& indices, const at::Tensor& input,
              Window rows, Window columns) {
  const at::IntArrayRef in = input.sizes().slice(input.dim() - 2);
  const at::IntArrayRef out = result.sizes().slice(input.dim() - 2);
  const std::vector<int32_t> taps = find_taps(in, out, rows, columns);
  const int64_t outputs = out[0] * out[1];
  AT_DISPATCH_FLOATING_TYPES(input.scalar_type(), "max_pool", [&] {
    auto* values = result.mutable_data_ptr<scalar_t>();
    auto* places = indices.mutable_data_ptr<int64_t>();
    const auto* planes = input.const_data_ptr<scalar_t>();
    const int64_t grain = kGrain / std::ssize(taps) + 1;
    at::parallel_for(0, result.numel() / outputs, grain, [&](int64_t plane, int64_t end) {
      for (; plane < end; ++plane) {
        pool_plane(values + plane * outputs, places + plane * outputs,
                   planes + plane * in[0] * in[1], taps.data(), rows.size * columns.size, outputs);
      }
    });
  });
}

}  // namespace wholebatch::ops
