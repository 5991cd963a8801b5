// Statistics that merge without cancellation. They are always doubles, so a mean far larger than
// the spread costs no more than the input's own rounding.

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

#include "kernels/channels.h"
#include "kernels/ops.h"

namespace wholebatch::ops {
namespace {

/// Deviations from an infinity would turn an infinite mean into NaN.
double shift_near(double value) { return std::isfinite(value) ? value : 0; }

/// Adds up the deviations from `shift` and their squares.
template <class T>
WHOLEBATCH_VECTORISED void add_deviations(const T* data, Planes planes, double shift, double& sum,
                                          double& squares) {
  double first = 0;
  double second = 0;
  for (int64_t row = 0; row < planes.rows; ++row, data += planes.channels * planes.plane) {
#pragma omp simd reduction(+ : first, second)
    for (int64_t i = 0; i < planes.plane; ++i) {
      const double deviation = static_cast<double>(data[i]) - shift;
      first += deviation;
      second += deviation * deviation;
    }
  }
  sum = first;
  squares = second;
}

template <class T>
void channel_moments(const at::Tensor& self, double* out) {
  const Planes planes(self);
  const auto count = static_cast<double>(planes.rows * planes.plane);
  planes.for_channels([&](int64_t channel) {
    const T* data = self.const_data_ptr<T>() + planes.offset(0, channel);
    // Any sample lies within sqrt(count) deviations of the mean. That is near enough for floats
    // summed as doubles. Doubles take a second pass, about the mean itself.
    double mean = data[0];
    double sum = 0;
    double squares = 0;
    for (int pass = 0; pass < (std::is_same_v<T, double> ? 2 : 1); ++pass) {
      mean = shift_near(mean);
      add_deviations(data, planes, mean, sum, squares);
      mean += sum / count;
    }
    out[channel] = count;
    out[planes.channels + channel] = mean;
    out[2 * planes.channels + channel] = std::max(squares - sum * sum / count, 0.0);
  });
}

/// Adds the deviations of a row's elements from their `shifts`, and the squares of those.
template <class T>
WHOLEBATCH_VECTORISED void add_row_deviations(const T* row, int64_t count, const double* shifts,
                                              double* sums, double* squares) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const double deviation = static_cast<double>(row[i]) - shifts[i];
    sums[i] += deviation;
    squares[i] += deviation * deviation;
  }
}

/// As `channel_moments`, for the columns of a contiguous matrix.
template <class T>
void column_moments(const T* data, int64_t rows, int64_t columns, double* out) {
  constexpr int64_t kFewestColumns = 64;  // Threads should not share cache lines.
  const auto count = static_cast<double>(rows);
  const int64_t grain = std::max(kGrain / rows, kFewestColumns);
  at::parallel_for(0, columns, grain, [&](int64_t begin, int64_t end) {
    const int64_t width = end - begin;
    double* sums = out + begin;  // The counts take their place at the end.
    double* means = sums + columns;
    double* squares = means + columns;
    std::copy_n(data + begin, width, means);
    for (int pass = 0; pass < (std::is_same_v<T, double> ? 2 : 1); ++pass) {
      std::transform(means, means + width, means, shift_near);
      std::fill_n(sums, width, 0);
      std::fill_n(squares, width, 0);
      for (int64_t row = 0; row < rows; ++row) {
        add_row_deviations(data + row * columns + begin, width, means, sums, squares);
      }
      for (int64_t i = 0; i < width; ++i) {
        means[i] += sums[i] / count;
        squares[i] = std::max(squares[i] - sums[i] * sums[i] / count, 0.0);
      }
    }
    std::fill_n(sums, width, count);
  });
}

/// Whether memory holds a matrix with a row for each sample, as it does in channels-last.
bool has_samples_as_rows(const at::Tensor& self, at::IntArrayRef dims) {
  if (!self.is_cpu() || self.numel() == 0 || !self.is_non_overlapping_and_dense() ||
      (self.scalar_type() != at::kFloat && self.scalar_type() != at::kDouble)) {
    return false;
  }
  int64_t columns = 1;
  for (int64_t dim = self.dim() - 1; dim >= 0; --dim) {
    if (std::ranges::find(dims, dim) == dims.end() && self.size(dim) > 1) {
      if (self.stride(dim) != columns) {
        return false;
      }
      columns *= self.size(dim);
    }
  }
  constexpr int64_t kVector = 4;
  return columns >= kVector;
}

bool keeps_only_channels(const at::Tensor& self, at::IntArrayRef dims) {
  return Planes::suit(self) && std::ssize(dims) + 1 == self.dim() &&
         std::ranges::find(dims, 1) == dims.end();
}

bool suits_aten(const at::Tensor& self, at::IntArrayRef dims) {
  return has_aten_halves(self.device()) && self.dim() >= 2 && self.numel() > 0 &&
         self.is_floating_point() && std::ssize(dims) + 1 == self.dim() &&
         std::ranges::find(dims, 1) == dims.end();
}

/// It has the range of the dtype in which PyTorch's `std` squares deviations.
at::ScalarType deviation_dtype(const at::Tensor& self) {
  return self.is_cpu() && self.scalar_type() == at::kFloat ? at::kDouble
                                                           : at::toOpMathType(self.scalar_type());
}

at::Tensor moments_kernel(const at::Tensor& self, at::IntArrayRef dims) {
  std::vector<int64_t> sizes{3};
  int64_t count = 1;
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    if (std::ranges::find(dims, dim) == dims.end()) {
      sizes.push_back(self.size(dim));
    } else {
      count *= self.size(dim);
    }
  }
  at::Tensor out = at::empty(sizes, self.options().dtype(at::kDouble));
  if (self.is_meta()) {
    return out;
  }
  if (suits_aten(self, dims)) {
    const auto [mean, variance] = at::batch_norm_update_stats(self, std::nullopt, std::nullopt, 0);
    out[0].fill_(count);
    out[1].copy_(mean);
    out[2].copy_(variance).mul_(count);
    return out;
  }
  if (keeps_only_channels(self, dims)) {
    AT_DISPATCH_FLOATING_TYPES(self.scalar_type(), "moments", [&] {
      channel_moments<scalar_t>(self, out.mutable_data_ptr<double>());
    });
    return out;
  }
  if (has_samples_as_rows(self, dims)) {
    AT_DISPATCH_FLOATING_TYPES(self.scalar_type(), "moments", [&] {
      column_moments(self.const_data_ptr<scalar_t>(), count, self.numel() / count,
                     out.mutable_data_ptr<double>());
    });
    return out;
  }
  // Two passes. The second also finds what rounding took from the first one's mean.
  const at::Tensor deviations =
      self.to(deviation_dtype(self), /*non_blocking=*/false, /*copy=*/true);
  const at::Tensor rough = deviations.mean(dims, /*keepdim=*/true).nan_to_num_(0, 0, 0);
  deviations.sub_(rough);
  const at::Tensor rest = deviations.sum(dims).to(at::kDouble) / count;
  out[0].fill_(count);
  out[1].copy_(rest + rough.view(rest.sizes()));
  out[2].copy_((deviations.square_().sum(dims) - rest.square() * count).clamp_min(0));
  return out;
}

}  // namespace

at::Tensor moments(const at::Tensor& self, at::IntArrayRef dims) {
  static const auto op = find_op("wholebatch::moments", moments_kernel);
  return op.call(self, dims);
}

int64_t moments_workspace(const at::Tensor& self, at::IntArrayRef dims) {
  return suits_aten(self, dims) || keeps_only_channels(self, dims) ||
                 has_samples_as_rows(self, dims)
             ? 0
             : self.numel() * static_cast<int64_t>(c10::elementSize(deviation_dtype(self)));
}

void merge_moments(const at::Tensor& total, const at::Tensor& part) {
  const at::Tensor gap = part[1] - total[1];
  const at::Tensor share = part[0] / (total[0] + part[0]);
  total[2].add_(part[2]).addcmul_(gap.square() * share, total[0]);
  total[1].add_((gap * share).where(gap.isfinite(), part[1]));
  total[0].add_(part[0]);
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def("moments(Tensor self, int[] dims) -> Tensor");
  library.impl("moments", c10::DispatchKey::CompositeExplicitAutograd, moments_kernel);
}

}  // namespace wholebatch::ops
