// A block of the right factor is packed into panels that stay in the second-level cache. Six rows
// of the left factor stay in the first-level cache while they meet each panel, and their tile of
// the result stays in registers.

#include <functional>
#include <utility>

#include "kernels/gemm_packing.h"

namespace wholebatch::ops {
namespace {

constexpr int64_t kRows = kGemmRows;
constexpr int64_t kDepthBytes = 1024;
constexpr int64_t kRightBlockBytes = 256 << 10;
constexpr int64_t kLeftBlockRows = 86 * kRows;
constexpr int64_t kRightPanelBytes = 256;
constexpr int64_t kMostColumns = 1024;

template <class T>
struct alignas(kCacheLine) Scratch {
  std::array<T, kRightBlockBytes / sizeof(T)> right;
  std::array<T, kLeftBlockRows * kDepthBytes / sizeof(T)> left;
  /// Rows for the tiles that reach over the result's edge.
  std::array<T, kMostColumns> nowhere;
  std::array<std::array<T, kRightPanelBytes / sizeof(T)>, kRows> edge;
};

/// Six rows of a product.
template <class T>
struct Strip {
  std::array<const T*, kRows> left;
  std::array<const T*, kRows> addend;
  std::array<T*, kRows> result;
};

/// Makes `kVectors` vectors of each row of a strip, from column `first` on. It takes on the
/// instruction set of its caller.
template <class T, int64_t kBytes, int64_t kVectors, int64_t kWidth, bool kPacked>
[[gnu::always_inline]] inline void multiply(const Strip<T>& strip, const T* panel, int64_t depth,
                                            int64_t first) {
  using Lanes = Vector<T, kBytes>;
  for (const T* row : strip.result) {
    for (int64_t byte = 0; byte <= kVectors * kBytes; byte += kCacheLine) {
      __builtin_prefetch(row + first + elements_in<T>(byte), 1);
    }
  }
  Lanes sums[kRows][kVectors] = {};  // NOLINT(*-avoid-c-arrays): std::array drops the attributes
#pragma GCC unroll 4
  for (int64_t step = 0; step < depth; ++step) {
    const auto* right = reinterpret_cast<const Lanes*>(panel + step * kWidth);
#pragma GCC unroll 6
    for (int64_t row = 0; row < kRows; ++row) {
      const T left = kPacked ? strip.left[0][step * kRows + row] : strip.left[row][step];
#pragma GCC unroll 4
      for (int64_t i = 0; i < kVectors; ++i) {
        sums[row][i] += left * right[i];
      }
    }
  }
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
    const T* addend = strip.addend[row];
    T* result = strip.result[row];
#pragma GCC unroll 4
    for (int64_t i = 0; i < kVectors; ++i) {
      if (addend != nullptr) {
        sums[row][i] += reinterpret_cast<const Lanes*>(addend + first)[i];
      }
      reinterpret_cast<Lanes*>(result + first)[i] = sums[row][i];
    }
  }
}

// A tile takes 12 of AVX2's 16 registers, or 24 of AVX-512's 32. A half tile is half as wide.

template <class T>
struct Avx2 {
  static constexpr int64_t kWidth = dense_width<T>(Instructions::Avx2);

  template <int64_t kHalves, bool kPacked>
  WHOLEBATCH_AVX2 static void tile(const Strip<T>& strip, const T* panel, int64_t depth,
                                   int64_t first) {
    multiply<T, 32, kHalves, kWidth, kPacked>(strip, panel, depth, first);
  }
};

template <class T>
struct Avx512 {
  static constexpr int64_t kWidth = dense_width<T>(Instructions::Avx512);

  template <int64_t kHalves, bool kPacked>
  WHOLEBATCH_AVX512 static void tile(const Strip<T>& strip, const T* panel, int64_t depth,
                                     int64_t first) {
    multiply<T, 64, 2 * kHalves, kWidth, kPacked>(strip, panel, depth, first);
  }
};

template <class T, class Tiles>
class Blocked {
 public:
  /// Rows that run along the depth are read where they lie.
  explicit Blocked(const Gemm<T>& gemm) : gemm_(gemm), packs_left_(!gemm.left.runs_deep) {}

  void run() {
    const int64_t depth = even_block(gemm_.depth, kDepthBytes / sizeof(T), 8);
    const int64_t rows = packs_left_ ? even_block(gemm_.rows, kLeftBlockRows, kRows) : gemm_.rows;
    for (int64_t row = 0; row < gemm_.rows; row += rows) {
      const Gemm<T> band = gemm_.part(row, 0, std::min(rows, gemm_.rows - row), gemm_.columns);
      for (int64_t step = 0; step < gemm_.depth; step += depth) {
        run_band(band.steps(step, depth));
      }
    }
  }

 private:
  using Tile = void (*)(const Strip<T>&, const T*, int64_t, int64_t);
  static constexpr int64_t kWidth = Tiles::kWidth;

  template <int64_t kHalves>
  Tile tile() const {
    if (packs_left_) {
      return Tiles::template tile<kHalves, true>;
    }
    return Tiles::template tile<kHalves, false>;
  }

  void run_band(const Gemm<T>& band) {
    if (packs_left_) {
      pack<kRows>(band.left, band.rows, band.depth, memory_.left.data());
    }
    const int64_t most = std::min(std::ssize(memory_.right) / band.depth, kMostColumns);
    const int64_t columns = even_block(band.columns, most / kWidth * kWidth, kWidth);
    for (int64_t column = 0; column < band.columns; column += columns) {
      const Gemm<T> block =
          band.part(0, column, band.rows, std::min(columns, band.columns - column));
      pack<kWidth>(block.right, block.columns, block.depth, memory_.right.data());
      Strip<T> next = strip_at(block, 0);
      for (int64_t row = kRows; row < block.rows + kRows; row += kRows) {
        const Strip<T> strip = row < block.rows ? std::exchange(next, strip_at(block, row)) : next;
        run_strip(strip, next, block.columns, block.depth);
      }
    }
  }

  Strip<T> strip_at(const Gemm<T>& block, int64_t first) const {
    Strip<T> strip{};
    for (int64_t i = 0; i < kRows; ++i) {
      const int64_t row = std::min(first + i, block.rows - 1);
      strip.left[i] =
          packs_left_ ? memory_.left.data() + (first + i) * block.depth : block.left.lines[row];
      strip.addend[i] = block.addend.data != nullptr ? block.addend[row] : nullptr;
      strip.result[i] = row == first + i ? block.result[row] : memory_.nowhere.data();
    }
    return strip;
  }

  void run_strip(const Strip<T>& strip, const Strip<T>& next, int64_t columns, int64_t depth) {
    constexpr int64_t kPerLine = kCacheLine / sizeof(T);
    const Tile full = tile<2>();
    int64_t fetched = 0;
    int64_t first = 0;
    for (; first + kWidth <= columns; first += kWidth) {
      for (; fetched < std::min(depth, 2 * (first + kWidth)); fetched += kPerLine) {
        for (const T* row : next.left) {
          __builtin_prefetch(row + fetched, 0, 2);
        }
      }
      full(strip, memory_.right.data() + first * depth, depth, first);
    }
    if (first < columns) {
      run_edge(strip, first, columns - first, depth);
    }
  }

  void run_edge(const Strip<T>& strip, int64_t first, int64_t columns, int64_t depth) {
    const T* panel = memory_.right.data() + first * depth;
    if (columns == kWidth / 2) {
      tile<1>()(strip, panel, depth, first);
      return;
    }
    Strip<T> aside{.left = strip.left};
    std::ranges::transform(memory_.edge, aside.result.begin(),
                           [](auto& row) { return row.data(); });
    (columns < kWidth / 2 ? tile<1>() : tile<2>())(aside, panel, depth, 0);
    for (int64_t row = 0; row < kRows; ++row) {
      const T* product = aside.result[row];
      if (strip.addend[row] == nullptr) {
        std::copy_n(product, columns, strip.result[row] + first);
      } else {
        std::transform(product, product + columns, strip.addend[row] + first,
                       strip.result[row] + first, std::plus<>());
      }
    }
  }

  const Gemm<T>& gemm_;
  bool packs_left_;
  Scratch<T>& memory_ = scratch<Scratch<T>>();
};

}  // namespace

template <class T>
void run_dense(const Gemm<T>& gemm, Instructions instructions) {
  if (instructions == Instructions::Avx512) {
    Blocked<T, Avx512<T>>(gemm).run();
  } else {
    Blocked<T, Avx2<T>>(gemm).run();
  }
}

template void run_dense(const Gemm<float>&, Instructions);
template void run_dense(const Gemm<double>&, Instructions);

}  // namespace wholebatch::ops
