// Products with so few rows, or so little depth, that each element of the large matrix is used only
// once or twice. Nothing is packed, and the time is that of reading the matrix.

#include <array>

#include "kernels/gemm.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

/// Four sums at once hide the latency of each.
template <class T>
WHOLEBATCH_VECTORISED std::array<T, 4> dots(const T* left, const std::array<const T*, 4>& right,
                                            int64_t depth) {
  const auto [a, b, c, d] = right;
  T sum_a = 0;
  T sum_b = 0;
  T sum_c = 0;
  T sum_d = 0;
#pragma omp simd reduction(+ : sum_a, sum_b, sum_c, sum_d)
  for (int64_t step = 0; step < depth; ++step) {
    sum_a += left[step] * a[step];
    sum_b += left[step] * b[step];
    sum_c += left[step] * c[step];
    sum_d += left[step] * d[step];
  }
  return {sum_a, sum_b, sum_c, sum_d};
}

/// result = addend + scale * line. The addend may be the result, or null.
template <class T>
WHOLEBATCH_VECTORISED void add_scaled(T* result, const T* addend, T scale, const T* line,
                                      int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    result[i] = addend != nullptr ? addend[i] + scale * line[i] : scale * line[i];
  }
}

}  // namespace

template <class T>
void run_dots(const Gemm<T>& gemm) {
  for (int64_t first = 0; first < gemm.columns; first += 4) {
    const int64_t count = std::min<int64_t>(4, gemm.columns - first);
    std::array<const T*, 4> columns{};
    for (int64_t i = 0; i < 4; ++i) {
      columns[i] = gemm.right.lines[first + std::min(i, count - 1)];
    }
    for (int64_t row = 0; row < gemm.rows; ++row) {
      const std::array<T, 4> sums = dots(gemm.left.lines[row], columns, gemm.depth);
      for (int64_t i = 0; i < count; ++i) {
        gemm.result[row][first + i] =
            gemm.addend.data != nullptr ? gemm.addend[row][first + i] + sums[i] : sums[i];
      }
    }
  }
}

template <class T>
void run_outer(const Gemm<T>& gemm, bool skips_zeros) {
  for (int64_t row = 0; row < gemm.rows; ++row) {
    T* result = gemm.result[row];
    const T* addend = gemm.addend.data != nullptr ? gemm.addend[row] : nullptr;
    for (int64_t step = 0; step < gemm.depth; ++step) {
      const T scale = *gemm.left.after(row, step).lines.data;
      if (scale != 0 || addend != result || !skips_zeros) {
        add_scaled(result, addend, scale, gemm.right.lines[step], gemm.columns);
        addend = result;
      }
    }
  }
}

template void run_dots(const Gemm<float>&);
template void run_dots(const Gemm<double>&);
template void run_outer(const Gemm<float>&, bool);
template void run_outer(const Gemm<double>&, bool);

}  // namespace wholebatch::ops
