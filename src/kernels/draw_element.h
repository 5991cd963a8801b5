#pragma once

// The arithmetic of a counter-based draw, for the host and for a GPU. The build also embeds this
// file as text, which NVRTC compiles with no headers, so it uses nothing but what is named here.
//
// Element i takes the i-th output of SplitMix64 (Steele, Lea and Flood, 2014) seeded with the key,
// where i is its place in the memory of the full tensor. That output is a pure function of key and
// i, so any micro-batch can be drawn, and drawn again, alone. A Bernoulli draw needs only 32 bits,
// so two elements share an output.

#ifdef __CUDACC_RTC__
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint64_t = unsigned long long;
#else
#include <cmath>
#include <cstdint>
#endif

namespace wholebatch::ops {

#ifdef __CUDACC_RTC__
#define natural_log log
#else
using std::floor, std::ilogb, std::ldexp, std::rint;
// On the host these round as ATen's kernels do.
float erfinv(float value);
double erfinv(double value);
float natural_log(float value);
double natural_log(double value);
#endif

enum class Distribution : uint8_t {
  Bernoulli,    ///< 1 with probability `a`.
  Uniform,      ///< From `a` up to `b`.
  Normal,       ///< Mean `a`, deviation `b`.
  Exponential,  ///< Rate `a`.
  Integer,      ///< From `a` up to `b`.
};

/// A piece's elements are runs of `length`, which start at `first` and lie `stride` apart in the
/// tensor that it was cut from.
struct Runs {
  int64_t first = 0;
  int64_t length = 0;
  int64_t stride = 0;
};

/// All that a kernel is told.
struct Draw {
  static constexpr int32_t kMostLevels = 6;

  uint64_t key = 0;
  int64_t count = 0;
  double a = 0;
  double b = 0;
  /// The cuts that lead from the piece out to the full tensor, from the innermost.
  Runs levels[kMostLevels];  // NOLINT(*-avoid-c-arrays): NVRTC has no <array>
  int32_t depth = 0;
  /// If the result is narrower than a float: its digits, and its least normal exponent.
  int32_t digits = 0;
  int32_t least_exponent = 0;
  Distribution distribution = Distribution::Bernoulli;
  /// It writes doubles, or else floats. A Bernoulli draw writes bytes.
  bool is_wide = false;
};

inline uint64_t output_at(uint64_t key, int64_t index) {
  uint64_t z = key + static_cast<uint64_t>(index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

/// From the open interval (0, 1). It has one bit less than the mantissa, so that the middle of
/// every interval is exact.
template <class Real>
Real unit_at(uint64_t key, int64_t index) {
  constexpr int kBits = sizeof(Real) == sizeof(double) ? 52 : 23;
  constexpr Real kScale = Real{1} / static_cast<Real>(uint64_t{1} << kBits);
  const auto bits = static_cast<int64_t>(output_at(key, index) >> (64 - kBits));
  return (static_cast<Real>(bits) + Real{0.5}) * kScale;
}

/// An element is kept if its 32 bits, as a number, are less than this.
inline int64_t threshold_of(double keep) {
  return static_cast<int64_t>(floor(keep * 4294967296.0 + 0.5));
}

/// To the nearest number of the result's dtype.
template <class Real>
Real narrowed(const Draw& draw, Real value) {
  if (draw.digits == 0 || value == 0) {
    return value;
  }
  const int exponent = ilogb(value) > draw.least_exponent ? ilogb(value) : draw.least_exponent;
  return ldexp(rint(ldexp(value, draw.digits - 1 - exponent)), exponent + 1 - draw.digits);
}

template <class Real>
Real real_at(const Draw& draw, int64_t index) {
  const Real unit = unit_at<Real>(draw.key, index);
  const auto a = static_cast<Real>(draw.a);
  const auto b = static_cast<Real>(draw.b);
  if (draw.distribution == Distribution::Normal) {
    constexpr double kRootOfTwo = 1.4142135623730951;  // NOLINT(modernize-use-std-numbers)
    return erfinv(unit * 2 - 1) * static_cast<Real>(draw.b * kRootOfTwo) + a;
  }
  if (draw.distribution == Distribution::Exponential) {
    return natural_log(unit) / -a;
  }
  const Real offset = unit * static_cast<Real>(draw.b - draw.a);
  if (draw.distribution == Distribution::Integer) {
    return floor(offset) + a < b ? floor(offset) + a : b - 1;
  }
  // Rounding must not reach the open end.
  return narrowed(draw, offset + a) == narrowed(draw, b) ? a : offset + a;
}

inline void draw_element(const Draw& draw, void* out, int64_t place) {
  int64_t index = place;
  for (int32_t level = 0; level < draw.depth; ++level) {
    const Runs& runs = draw.levels[level];  // NOLINT(*-constant-array-index)
    const int64_t run = index < runs.length ? 0 : index / runs.length;  // A GPU divides slowly.
    index += runs.first + run * (runs.stride - runs.length);
  }
  if (draw.distribution == Distribution::Bernoulli) {
    const uint64_t bits = output_at(draw.key, index >> 1) >> (index & 1) * 32 & 0xffffffff;
    static_cast<uint8_t*>(out)[place] = static_cast<int64_t>(bits) < threshold_of(draw.a) ? 1 : 0;
  } else if (draw.is_wide) {
    static_cast<double*>(out)[place] = real_at<double>(draw, index);
  } else {
    static_cast<float*>(out)[place] = real_at<float>(draw, index);
  }
}

}  // namespace wholebatch::ops

#ifdef __CUDACC_RTC__
extern "C" __global__ void wholebatch_draw(const __grid_constant__ wholebatch::ops::Draw draw,
                                           void* out) {
  const int64_t threads = static_cast<int64_t>(gridDim.x) * blockDim.x;
  int64_t place = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  for (; place < draw.count; place += threads) {
    wholebatch::ops::draw_element(draw, out, place);
  }
}
#endif
