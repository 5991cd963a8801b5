// Counter-based random numbers. Element i takes the i-th output of SplitMix64 (Steele, Lea and
// Flood, 2014) seeded with the key, where i is its place in the memory of the full tensor. That
// output is a pure function of key and i, so any micro-batch can be drawn, and drawn again, alone.

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/ops.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;
constexpr uint64_t kFirstMultiplier = 0xbf58476d1ce4e5b9;
constexpr uint64_t kSecondMultiplier = 0x94d049bb133111eb;

/// Three int64 temporaries of a part then take three bytes for each element of the whole.
constexpr int64_t kPortableParts = 8;

/// The output's elements are runs of `length`, which start at `first` and lie `stride` apart in
/// the full tensor.
struct Runs {
  int64_t first;
  int64_t length;
  int64_t stride;
};

inline uint64_t mix(uint64_t z) {
  z = (z ^ (z >> 30)) * kFirstMultiplier;
  z = (z ^ (z >> 27)) * kSecondMultiplier;
  return z ^ (z >> 31);
}

/// One bit short of the mantissa, so that the middle of every interval is exact.
template <class T>
constexpr int kUnitBits = std::numeric_limits<T>::digits - 1;

template <class T>
WHOLEBATCH_VECTORISED void fill_unit(T* out, int64_t count, uint64_t state) {
  constexpr T kScale = T{1} / static_cast<T>(uint64_t{1} << kUnitBits<T>);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t bits = mix(state + static_cast<uint64_t>(i) * kIncrement) >> (64 - kUnitBits<T>);
    out[i] = (static_cast<T>(static_cast<int64_t>(bits)) + T{0.5}) * kScale;
  }
}

template <class T>
WHOLEBATCH_VECTORISED void fill_bernoulli(T* out, int64_t count, uint64_t state,
                                          int64_t threshold) {
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t bits = mix(state + static_cast<uint64_t>(i) * kIncrement) >> 11;
    out[i] = static_cast<int64_t>(bits) < threshold ? T{1} : T{0};
  }
}

/// Calls `fill(out, count, state)` for each stretch of consecutive indices.
template <class T, class Fill>
void fill_runs(const at::Tensor& flat, uint64_t key, Runs runs, Fill fill) {
  T* out = flat.mutable_data_ptr<T>();
  at::parallel_for(0, flat.numel(), kGrain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t within = begin % runs.length;
      const int64_t count = std::min(end - begin, runs.length - within);
      const auto index =
          static_cast<uint64_t>(runs.first + begin / runs.length * runs.stride + within);
      fill(out + begin, count, key + (index + 1) * kIncrement);
      begin += count;
    }
  });
}

at::Tensor shift_right(const at::Tensor& bits, int places) {
  return bits.bitwise_right_shift(places).bitwise_and_(
      static_cast<int64_t>(~uint64_t{0} >> places));
}

/// Fills `flat` with `convert` of the top `width` bits of the same outputs, by ATen's operators and
/// so on any device. Their temporaries are wide, so it goes a part at a time.
template <class Convert>
void fill_portably(const at::Tensor& flat, uint64_t key, Runs runs, int width, Convert convert) {
  const int64_t step = (flat.numel() + kPortableParts - 1) / kPortableParts;
  for (int64_t begin = 0; begin < flat.numel(); begin += step) {
    const int64_t end = std::min(begin + step, flat.numel());
    const at::Tensor z = at::arange(begin, end, flat.options().dtype(at::kLong));
    if (runs.length < flat.numel()) {
      z.add_(z.div(runs.length, "floor"), runs.stride - runs.length);
    }
    z.add_(runs.first + 1).mul_(static_cast<int64_t>(kIncrement)).add_(static_cast<int64_t>(key));
    z.bitwise_xor_(shift_right(z, 30)).mul_(static_cast<int64_t>(kFirstMultiplier));
    z.bitwise_xor_(shift_right(z, 27)).mul_(static_cast<int64_t>(kSecondMultiplier));
    z.bitwise_xor_(shift_right(z, 31));
    flat.slice(0, begin, end).copy_(convert(shift_right(z, 64 - width)));
  }
}

/// Fills a float or double tensor from the open interval (0, 1).
void draw_unit(const at::Tensor& flat, uint64_t key, Runs runs, bool portable) {
  const bool single = flat.scalar_type() == at::kFloat;
  if (portable) {
    const int width = single ? kUnitBits<float> : kUnitBits<double>;
    fill_portably(flat, key, runs, width, [](at::Tensor bits) { return bits; });
    flat.add_(0.5).mul_(std::ldexp(1.0, -width));
  } else if (single) {
    fill_runs<float>(flat, key, runs, fill_unit<float>);
  } else {
    fill_runs<double>(flat, key, runs, fill_unit<double>);
  }
}

void draw_bernoulli(const at::Tensor& flat, uint64_t key, Runs runs, double p, bool portable) {
  const auto threshold = static_cast<int64_t>(std::ldexp(p, 53));
  const auto fill = [&](auto* out, int64_t count, uint64_t state) {
    fill_bernoulli(out, count, state, threshold);
  };
  if (portable) {
    fill_portably(flat, key, runs, 53, [&](const at::Tensor& bits) { return bits.lt(threshold); });
  } else if (flat.scalar_type() == at::kFloat) {
    fill_runs<float>(flat, key, runs, fill);
  } else if (flat.scalar_type() == at::kDouble) {
    fill_runs<double>(flat, key, runs, fill);
  } else {
    const at::Tensor bytes = at::empty(flat.sizes(), flat.options().dtype(at::kByte));
    fill_runs<uint8_t>(bytes, key, runs, fill);
    flat.copy_(bytes);
  }
}

void transform_unit(const at::Tensor& unit, Distribution distribution, double a, double b) {
  switch (distribution) {
    case Distribution::Normal:
      unit.mul_(2).sub_(1).erfinv_().mul_(b * std::numbers::sqrt2).add_(a);
      break;
    case Distribution::Exponential:
      unit.log_().div_(-a);
      break;
    case Distribution::Integer:
      unit.mul_(b - a).floor_().add_(a).clamp_max_(b - 1);
      break;
    default:
      unit.mul_(b - a).add_(a);
  }
}

/// `window` is {first, length, stride} of a micro-batch, or empty for the full tensor.
at::Tensor draw_kernel(const at::Tensor& self, const at::Scalar& key, int64_t kind, double a,
                       double b, at::IntArrayRef window, bool portable) {
  if (self.is_meta() || self.numel() == 0) {
    return self;
  }
  TORCH_CHECK(self.is_non_overlapping_and_dense(), "wholebatch::draw_: expected a dense tensor");
  const at::Tensor flat = self.as_strided({self.numel()}, {1});
  const Runs runs =
      window.size() == 3 ? Runs{window[0], window[1], window[2]} : Runs{0, self.numel(), 0};
  TORCH_CHECK(runs.length > 0 && self.numel() % runs.length == 0, "wholebatch::draw_: bad window");
  const auto seed = static_cast<uint64_t>(key.toLong());
  const auto distribution = static_cast<Distribution>(kind);
  portable = portable || !self.is_cpu();
  if (distribution == Distribution::Bernoulli) {
    draw_bernoulli(flat, seed, runs, a, portable);
    return self;
  }
  const bool wide = self.scalar_type() == at::kDouble || distribution == Distribution::Integer;
  const auto dtype = wide ? at::kDouble : at::kFloat;
  const at::Tensor unit =
      dtype == self.scalar_type() ? flat : at::empty(flat.sizes(), flat.options().dtype(dtype));
  draw_unit(unit, seed, runs, portable);
  transform_unit(unit, distribution, a, b);
  flat.copy_(unit);
  if (distribution == Distribution::Uniform) {
    flat.masked_fill_(flat.eq(b), a);  // Rounding must not reach the open end.
  }
  return self;
}

}  // namespace

void draw(const at::Tensor& self, int64_t key, Distribution distribution, double a, double b) {
  static const auto op = find_op("wholebatch::draw_", draw_kernel);
  op.call(self, key, static_cast<int64_t>(distribution), a, b, {}, false);
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def(
      "draw_(Tensor(a!) self, Scalar key, int distribution, float a, float b, int[] window, "
      "bool portable) -> Tensor(a!)");
  library.impl("draw_", c10::DispatchKey::CompositeExplicitAutograd, draw_kernel);
}

}  // namespace wholebatch::ops
