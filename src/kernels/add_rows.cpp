// The gradient of a bias, added straight into its accumulator.

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include <array>

#include "kernels/direct.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

constexpr int64_t kStripColumns = 256;
/// Rounding errors grow with the length of a sum, so short ones are added up in double.
constexpr int64_t kSummedRows = 32;

template <class T>
WHOLEBATCH_VECTORISED void add_strip(T* total, const T* input, int64_t rows, int64_t columns,
                                     int64_t stride) {
  std::array<double, kStripColumns> sums;
  std::array<T, kStripColumns> block;
  std::copy_n(total, columns, sums.begin());
  for (int64_t first = 0; first < rows; first += kSummedRows) {
    std::copy_n(input + first * stride, columns, block.begin());
    for (int64_t row = first + 1; row < std::min(first + kSummedRows, rows); ++row) {
      for (int64_t i = 0; i < columns; ++i) {
        block[i] += input[row * stride + i];
      }
    }
    for (int64_t i = 0; i < columns; ++i) {
      sums[i] += block[i];
    }
  }
  std::copy_n(sums.begin(), columns, total);
}

}  // namespace

void add_rows(const at::Tensor& total, const at::Tensor& input) {
  constexpr int64_t kGroup = 32;  // Of columns, so that threads share no cache line.
  const int64_t columns = total.numel();
  const int64_t rows = input.numel() / columns;
  AT_DISPATCH_FLOATING_TYPES(total.scalar_type(), "add_rows", [&] {
    auto* out = total.mutable_data_ptr<scalar_t>();
    const auto* values = input.const_data_ptr<scalar_t>();
    const int64_t groups = (columns + kGroup - 1) / kGroup;
    at::parallel_for(0, groups, kGrain / (kGroup * rows + 1) + 1, [&](int64_t begin, int64_t end) {
      const int64_t last = std::min(end * kGroup, columns);
      for (int64_t first = begin * kGroup; first < last; first += kStripColumns) {
        add_strip(out + first, values + first, rows, std::min(kStripColumns, last - first),
                  columns);
      }
    });
  });
}

}  // namespace wholebatch::ops
