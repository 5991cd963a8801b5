// With channels last, one tap of all filters pairs whole rows of the two images. oneDNN takes
// several times as long for this gradient in that layout.

#include "kernels/depthwise.h"

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

/// The rows of a rectangle of pixels.
template <class T>
struct Patch {
  const T* data;
  int64_t stride;
};

/// Adds the products of two rectangles to `totals`, by channel. `sums` has room for one row.
template <class T>
WHOLEBATCH_VECTORISED void add_patch_products(T* __restrict totals, T* __restrict sums, Patch<T> a,
                                              Patch<T> b, int64_t rows, int64_t length,
                                              int64_t channels) {
  for (int64_t i = 0; i < length; ++i) {
    sums[i] = a.data[i] * b.data[i];
  }
  for (int64_t row = 1; row < rows; ++row) {
    for (int64_t i = 0; i < length; ++i) {
      sums[i] += a.data[row * a.stride + i] * b.data[row * b.stride + i];
    }
  }
  for (int64_t first = 0; first < length; first += channels) {
    for (int64_t i = 0; i < channels; ++i) {
      totals[i] += sums[first + i];
    }
  }
}

template <class T>
Patch<T> patch_at(const at::Tensor& images, int64_t image, int64_t row, int64_t column) {
  const at::IntArrayRef sizes = images.sizes();
  return {images.const_data_ptr<T>() + ((image * sizes[1] + row) * sizes[2] + column) * sizes[3],
          sizes[2] * sizes[3]};
}

}  // namespace

void depthwise_filter_gradient(const at::Tensor& result, const at::Tensor& gradient,
                               const at::Tensor& images, int64_t top_padding,
                               int64_t left_padding) {
  const int64_t channels = result.size(0);
  const int64_t width = result.size(3);
  const at::Tensor totals = at::zeros({result.size(2), width, channels}, result.options());
  const int64_t grain = kGrain / (gradient.numel() + 1) + 1;
  AT_DISPATCH_FLOATING_TYPES(result.scalar_type(), "depthwise_filter_gradient", [&] {
    auto* taps = totals.mutable_data_ptr<scalar_t>();
    at::parallel_for(0, result.size(2) * width, grain, [&](int64_t begin, int64_t end) {
      std::vector<scalar_t> sums(gradient.size(2) * channels);
      for (int64_t image = 0; image < images.size(0); ++image) {
        for (int64_t tap = begin; tap < end; ++tap) {
          const int64_t down = tap / width - top_padding;
          const int64_t across = tap % width - left_padding;
          const int64_t top = std::max<int64_t>(0, -down);
          const int64_t left = std::max<int64_t>(0, -across);
          const int64_t rows = std::min(gradient.size(1), images.size(1) - down) - top;
          const int64_t columns = std::min(gradient.size(2), images.size(2) - across) - left;
          if (rows > 0 && columns > 0) {
            add_patch_products(taps + tap * channels, sums.data(),
                               patch_at<scalar_t>(gradient, image, top, left),
                               patch_at<scalar_t>(images, image, top + down, left + across), rows,
                               columns * channels, channels);
          }
        }
      }
    });
  });
  result.copy_(totals.permute({2, 0, 1}).unsqueeze(1));
}

}  // namespace wholebatch::ops
