#pragma once

// What the loops of dense and sparse products share: vectors, blocks, and copying a factor into
// the order in which it will be read.

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "kernels/gemm.h"

#ifdef __x86_64__
#define WHOLEBATCH_AVX2 [[gnu::target("avx2,fma,bmi")]]
#define WHOLEBATCH_AVX512 [[gnu::target("avx512f,fma,bmi")]]
#else
#define WHOLEBATCH_AVX2
#define WHOLEBATCH_AVX512
#endif

namespace wholebatch::ops {

inline constexpr int64_t kCacheLine = 64;

template <class T>
constexpr int64_t elements_in(int64_t bytes) {
  return bytes / int64_t{sizeof(T)};
}

template <class T, int64_t kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes), gnu::aligned(sizeof(T)), gnu::may_alias]] = T;
};

template <class T, int64_t kBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

/// The calling thread's one instance, uninitialised.
template <class Scratch>
Scratch& scratch() {
  thread_local const auto memory = std::make_unique_for_overwrite<Scratch>();
  return *memory;
}

/// The size of the fewest equal blocks of at most `most`, which is a multiple of `unit`.
inline int64_t even_block(int64_t size, int64_t most, int64_t unit) {
  const int64_t blocks = (size + most - 1) / most;
  return ((size + blocks - 1) / blocks + unit - 1) / unit * unit;
}

/// Writes four elements of each of four lines as four runs, `stride` apart.
template <class T>
void transpose_four(const std::array<const T*, 4>& lines, int64_t at, T* out, int64_t stride) {
  using Four = Vector<T, 4 * sizeof(T)>;
  const Four a = *reinterpret_cast<const Four*>(lines[0] + at);
  const Four b = *reinterpret_cast<const Four*>(lines[1] + at);
  const Four c = *reinterpret_cast<const Four*>(lines[2] + at);
  const Four d = *reinterpret_cast<const Four*>(lines[3] + at);
  const Four ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  const Four ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
  const Four cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
  const Four cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
  *reinterpret_cast<Four*>(out) = __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(out + stride) = __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7);
  *reinterpret_cast<Four*>(out + 2 * stride) =
      __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(out + 3 * stride) =
      __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7);
}

// A packed factor is a sequence of panels of [depth, kWidth]. The last is filled up with zeros.

template <int64_t kWidth, class T>
void pack_deep_lines(Lines<const T> lines, int64_t size, int64_t depth, T* out) {
  const auto place = [&](int64_t line) {
    return out + line / kWidth * kWidth * depth + line % kWidth;
  };
  for (int64_t first = 0; first < size; first += 4) {
    int64_t done = 0;
    if (first + 4 <= size) {
      const std::array four{lines[first], lines[first + 1], lines[first + 2], lines[first + 3]};
      for (T* to = place(first); done + 4 <= depth; done += 4) {
        __builtin_prefetch(four[done / 4 % 4] + 8 * lines.stride + done);
        transpose_four(four, done, to + done * kWidth, kWidth);
      }
    }
    for (int64_t line = first; line < std::min(first + 4, size); ++line) {
      for (int64_t step = done; step < depth; ++step) {
        place(line)[step * kWidth] = lines[line][step];
      }
    }
  }
}

template <int64_t kWidth, class T>
void pack_wide_lines(Lines<const T> lines, int64_t size, int64_t depth, T* out) {
  constexpr int64_t kSteps = 8;  // Taken together, they fill whole cache lines of a panel.
  const int64_t full = size / kWidth * kWidth;
  int64_t done = 0;
  for (; done + kSteps <= depth; done += kSteps) {
    std::array<const T*, kSteps> from{};
    for (int64_t step = 0; step < kSteps; ++step) {
      from[step] = lines[done + step];
    }
    const int64_t ahead = lines[std::min(done + kSteps, depth - 1)] - from[0];
    for (int64_t first = 0; first < full; first += kWidth) {
      for (int64_t step = 0; step < kSteps; ++step) {
        __builtin_prefetch(from[step] + ahead + first, 0, 2);
        std::memcpy(out + first * depth + (done + step) * kWidth, from[step] + first,
                    kWidth * sizeof(T));
      }
    }
  }
  for (int64_t first = 0; first < size; first += kWidth) {
    for (int64_t step = first < full ? done : 0; step < depth; ++step) {
      std::copy_n(lines[step] + first, std::min(kWidth, size - first),
                  out + first * depth + step * kWidth);
    }
  }
}

template <int64_t kWidth, class T>
void pack(const Factor<T>& factor, int64_t size, int64_t depth, T* out) {
  if (size % kWidth != 0) {
    std::fill_n(out + size / kWidth * kWidth * depth, kWidth * depth, T{0});
  }
  if constexpr (kWidth % 4 == 0) {
    if (factor.runs_deep) {
      pack_deep_lines<kWidth>(factor.lines, size, depth, out);
      return;
    }
  }
  pack_wide_lines<kWidth>(factor.lines, size, depth, out);
}

}  // namespace wholebatch::ops
