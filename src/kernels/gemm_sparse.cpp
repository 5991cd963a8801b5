// Products whose left factor is largely zero, as after a ReLU or for padded tokens. A slice of the
// right factor stays in the first-level cache. A row of the result stays in registers, and takes
// one row of that slice for each bit in a mask of the left factor's nonzero elements.

#include <bit>

#include "kernels/gemm_packing.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace wholebatch::ops {
namespace {

/// Enough independent sums to keep two multipliers busy.
constexpr int64_t kVectors = 8;
constexpr int64_t kBlockRows = kSparseRows;
constexpr int64_t kBlockSlices = 4;
constexpr int64_t kMostSliceDepth = 64;
constexpr int64_t kMostPanelBytes = kVectors * 64;

template <class T>
struct alignas(kCacheLine) SparseScratch {
  /// By slice, row and step.
  std::array<T, kBlockSlices * kBlockRows * kMostSliceDepth> left;
  std::array<uint64_t, kBlockSlices * kBlockRows> masks;
  std::array<T, kMostSliceDepth * kMostPanelBytes / sizeof(T)> right;
  /// The block's sums for one panel, between slices.
  std::array<T, kBlockRows * kMostPanelBytes / sizeof(T)> sums;
};

/// Bit i is set unless element i is zero.
template <int64_t kCount, class T>
uint64_t nonzero_mask(const T* values) {
  uint64_t mask = 0;
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, float>) {
    for (int64_t i = 0; i < kCount; i += 16) {
      const auto four = [&](int64_t at) {
        return _mm_castps_si128(_mm_cmpneq_ps(_mm_loadu_ps(values + i + at), _mm_setzero_ps()));
      };
      const __m128i bytes =
          _mm_packs_epi16(_mm_packs_epi32(four(0), four(4)), _mm_packs_epi32(four(8), four(12)));
      mask |= static_cast<uint64_t>(_mm_movemask_epi8(bytes)) << i;
    }
    return mask;
  }
#endif
  for (int64_t i = 0; i < kCount; ++i) {
    mask |= static_cast<uint64_t>(values[i] != 0) << i;
  }
  return mask;
}

/// One slice of the depth, for a block of rows and one panel of columns.
template <class T>
struct Slice {
  int64_t rows;
  const T* left;
  const uint64_t* masks;
  const T* right;
  Lines<const T> addend;
  Lines<T> result;
};

/// It takes on the instruction set of its caller.
template <class T, int64_t kBytes, int64_t kDepth>
[[gnu::always_inline]] inline void multiply_slice(const Slice<T> slice) {
  using Lanes = Vector<T, kBytes>;
  constexpr int64_t kRowsAhead = 4;
  for (int64_t row = 0; row < slice.rows; ++row) {
    uint64_t mask = slice.masks[row];
    if (mask == 0 && slice.addend.data == slice.result.data) {
      continue;
    }
    for (int64_t byte = 0; byte < kVectors * kBytes; byte += kCacheLine) {
      __builtin_prefetch(slice.addend[row + kRowsAhead] + elements_in<T>(byte));
      __builtin_prefetch(slice.result[row + kRowsAhead] + elements_in<T>(byte), 1);
    }
    Lanes sums[kVectors] = {};  // NOLINT(*-avoid-c-arrays): std::array drops the attributes
    for (const T* left = slice.left + row * kDepth; mask != 0; mask &= mask - 1) {
      const int64_t step = std::countr_zero(mask);
      const auto* right = reinterpret_cast<const Lanes*>(slice.right) + step * kVectors;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kVectors; ++i) {
        sums[i] += left[step] * right[i];
      }
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < kVectors; ++i) {
      reinterpret_cast<Lanes*>(slice.result[row])[i] =
          sums[i] + reinterpret_cast<const Lanes*>(slice.addend[row])[i];
    }
  }
}

template <class T>
struct SparseAvx2 {
  static constexpr int64_t kWidth = sparse_width<T>(Instructions::Avx2);
  static constexpr int64_t kDepth = 64;

  WHOLEBATCH_AVX2 static void run(const Slice<T>& slice) { multiply_slice<T, 32, kDepth>(slice); }
};

template <class T>
struct SparseAvx512 {
  static constexpr int64_t kWidth = sparse_width<T>(Instructions::Avx512);
  static constexpr int64_t kDepth = 48;

  WHOLEBATCH_AVX512 static void run(const Slice<T>& slice) { multiply_slice<T, 64, kDepth>(slice); }
};

template <class T, class Slices>
class SparseBlocked {
 public:
  void run(const Gemm<T>& gemm) {
    const int64_t rows = even_block(gemm.rows, kBlockRows, 4);
    for (int64_t row = 0; row < gemm.rows; row += rows) {
      const Gemm<T> band = gemm.part(row, 0, std::min(rows, gemm.rows - row), gemm.columns);
      for (int64_t step = 0; step < gemm.depth; step += kBlockSlices * kDepth) {
        const Gemm<T> block = band.steps(step, kBlockSlices * kDepth);
        if (pack_left(block) || block.addend.data != block.result.data) {
          for (int64_t column = 0; column < gemm.columns; column += kWidth) {
            run_panel(block.part(0, column, block.rows, std::min(kWidth, gemm.columns - column)));
          }
        }
      }
    }
  }

 private:
  static constexpr int64_t kWidth = Slices::kWidth;
  static constexpr int64_t kDepth = Slices::kDepth;
  static constexpr std::array<T, kWidth> kZeros{};

  /// Returns whether any element is not zero.
  bool pack_left(const Gemm<T>& block) {
    // With the roles of rows and steps swapped, a panel is a slice.
    pack<kDepth>(Factor<T>{block.left.lines, !block.left.runs_deep}, block.depth, block.rows,
                 memory_.left.data());
    uint64_t any = 0;
    for (int64_t i = 0; i < (block.depth + kDepth - 1) / kDepth * block.rows; ++i) {
      any |= memory_.masks[i] = nonzero_mask<kDepth>(memory_.left.data() + i * kDepth);
    }
    return any != 0;
  }

  void run_panel(const Gemm<T>& panel) {
    const Lines<T> sums{memory_.sums.data(), kWidth};
    const bool is_narrow = panel.columns < kWidth;
    Lines<const T> addend = panel.addend.data != nullptr ? panel.addend : Lines{kZeros.data(), 0};
    if (is_narrow) {
      for (int64_t row = 0; row < panel.rows; ++row) {
        std::fill(std::copy_n(addend[row], panel.columns, sums[row]), sums[row + 1], T{0});
      }
      addend = {sums.data, sums.stride};
    }
    for (int64_t step = 0, first = 0; step < panel.depth; step += kDepth, first += panel.rows) {
      const int64_t depth = std::min(kDepth, panel.depth - step);
      const Lines<T> result = step + depth < panel.depth || is_narrow ? sums : panel.result;
      pack<kWidth>(panel.right.after(0, step), panel.columns, depth, memory_.right.data());
      Slices::run({panel.rows, memory_.left.data() + first * kDepth, memory_.masks.data() + first,
                   memory_.right.data(), addend, result});
      addend = {sums.data, sums.stride};
    }
    for (int64_t row = 0; row < panel.rows && is_narrow; ++row) {
      std::copy_n(sums[row], panel.columns, panel.result[row]);
    }
  }

  SparseScratch<T>& memory_ = scratch<SparseScratch<T>>();
};

}  // namespace

template <class T>
void run_sparse(const Gemm<T>& gemm, Instructions instructions) {
  if (instructions == Instructions::Avx512) {
    SparseBlocked<T, SparseAvx512<T>>().run(gemm);
  } else {
    SparseBlocked<T, SparseAvx2<T>>().run(gemm);
  }
}

template void run_sparse(const Gemm<float>&, Instructions);
template void run_sparse(const Gemm<double>&, Instructions);

}  // namespace wholebatch::ops
