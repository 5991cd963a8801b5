#pragma once

// One thread's share of a matrix product, blocked for the caches as in Goto and van de Geijn's
// "Anatomy of High-Performance Matrix Multiplication". It knows nothing of ATen.

#include <algorithm>
#include <cstdint>

namespace wholebatch::ops {

/// The rows or the columns of a matrix, whichever are contiguous.
template <class T>
struct Lines {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t line) const { return data + line * stride; }
  /// What is left after `lines` lines, and `elements` elements of each.
  Lines after(int64_t lines, int64_t elements) const { return {(*this)[lines] + elements, stride}; }
};

/// An operand of a product, indexed by a row or column of the result and by the depth.
template <class T>
struct Factor {
  Lines<const T> lines;
  /// Whether a line runs along the depth. Otherwise there is a line for each step of it.
  bool runs_deep = false;

  Factor after(int64_t outer, int64_t depth) const {
    return {runs_deep ? lines.after(outer, depth) : lines.after(depth, outer), runs_deep};
  }
};

/// result = addend + left * right. The addend may be the result, or have no data.
template <class T>
struct Gemm {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Factor<T> left;
  Factor<T> right;
  Lines<const T> addend;
  Lines<T> result;

  /// The product that makes a rectangle of the result.
  Gemm part(int64_t row, int64_t column, int64_t row_count, int64_t column_count) const {
    return {row_count,
            column_count,
            depth,
            left.after(row, 0),
            right.after(column, 0),
            addend.data != nullptr ? addend.after(row, column) : addend,
            result.after(row, column)};
  }

  /// The product over at most `count` steps of the depth. It adds to what the earlier ones left.
  Gemm steps(int64_t first, int64_t count) const {
    return {rows,
            columns,
            std::min(count, depth - first),
            left.after(0, first),
            right.after(0, first),
            first > 0 ? Lines<const T>{result.data, result.stride} : addend,
            result};
  }
};

enum class Instructions : uint8_t { Avx2, Avx512 };

// The dense loops take kGemmRows rows at a time, and the sparse ones up to kSparseRows. Each takes
// its width in columns.

inline constexpr int64_t kGemmRows = 6;
inline constexpr int64_t kSparseRows = 256;

template <class T>
constexpr int64_t dense_width(Instructions instructions) {
  return (instructions == Instructions::Avx512 ? 4 * 64 : 2 * 32) / sizeof(T);
}

template <class T>
constexpr int64_t sparse_width(Instructions instructions) {
  return (instructions == Instructions::Avx512 ? 8 * 64 : 8 * 32) / sizeof(T);
}

// For float and double. All sizes must be positive.

template <class T>
void run_dense(const Gemm<T>& gemm, Instructions instructions);

/// Passes over the zeros of the left factor, so the right one must be finite.
template <class T>
void run_sparse(const Gemm<T>& gemm, Instructions instructions);

/// For few rows. Both factors must run along the depth.
template <class T>
void run_dots(const Gemm<T>& gemm);

/// For little depth. The right factor must not run along it, and must be finite if `skips_zeros`.
template <class T>
void run_outer(const Gemm<T>& gemm, bool skips_zeros);

}  // namespace wholebatch::ops
