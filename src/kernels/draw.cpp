// Counter-based random numbers. Element i takes the i-th output of SplitMix64 (Steele, Lea and
// Flood, 2014) seeded with the key, where i is its place in the memory of the full tensor. That
// output is a pure function of key and i, so any micro-batch can be drawn, and drawn again, alone.
// A Bernoulli draw needs only 32 bits, so two elements share an output.

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "aten/tensor_type.h"
#include "kernels/direct.h"
#include "kernels/ops.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;
constexpr uint64_t kFirstMultiplier = 0xbf58476d1ce4e5b9;
constexpr uint64_t kSecondMultiplier = 0x94d049bb133111eb;

/// Four int64 temporaries of a part then take four bytes for each element of the whole.
constexpr int64_t kPortableParts = 8;

/// A piece's elements are runs of `length`, which start at `first` and lie `stride` apart in the
/// tensor that it was cut from.
struct Runs {
  int64_t first;
  int64_t length;
  int64_t stride;
};

/// The cuts that lead from a piece out to the full tensor, from the innermost.
using Levels = c10::SmallVector<Runs, 3>;

Levels levels_of(const at::Tensor& tensor, at::IntArrayRef window) {
  TORCH_CHECK(window.size() % 3 == 0, "wholebatch: bad window");
  Levels levels;
  for (size_t end = window.size(); end > 0; end -= 3) {
    levels.push_back({window[end - 3], window[end - 2], window[end - 1]});
    TORCH_CHECK(levels.back().length > 0, "wholebatch: bad window");
  }
  TORCH_CHECK(levels.empty() || tensor.numel() % levels[0].length == 0, "wholebatch: bad window");
  return levels;
}

inline uint64_t output_at(uint64_t key, int64_t index) {
  uint64_t z = key + static_cast<uint64_t>(index + 1) * kIncrement;
  z = (z ^ (z >> 30)) * kFirstMultiplier;
  z = (z ^ (z >> 27)) * kSecondMultiplier;
  return z ^ (z >> 31);
}

/// One bit short of the mantissa, so that the middle of every interval is exact.
template <class T>
constexpr int kUnitBits = std::numeric_limits<T>::digits - 1;

template <class T>
WHOLEBATCH_VECTORISED void fill_unit(T* out, int64_t count, uint64_t key, int64_t index) {
  constexpr T kScale = T{1} / static_cast<T>(uint64_t{1} << kUnitBits<T>);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t bits = output_at(key, index + i) >> (64 - kUnitBits<T>);
    out[i] = (static_cast<T>(static_cast<int64_t>(bits)) + T{0.5}) * kScale;
  }
}

/// An element is kept if its 32 bits, as a number, are less than this.
int64_t threshold_of(double keep) { return std::llround(std::ldexp(keep, 32)); }

/// out = (kept ? scale : dropped) * in, or without `in` the first factor alone.
template <class T>
WHOLEBATCH_VECTORISED void mask(T* out, const T* in, int64_t count, uint64_t key, int64_t index,
                                int64_t threshold, T scale, T dropped) {
  constexpr int64_t kBlock = 512;
  const auto highest = static_cast<uint32_t>(threshold - 1);
  const T kept = threshold > 0 ? scale : dropped;
  std::array<uint64_t, kBlock / 2 + 1> outputs;  // NOLINT(*-member-init)
  std::array<uint32_t, kBlock> halves;           // NOLINT(*-member-init)
  for (int64_t done = 0; done < count; done += kBlock) {
    const int64_t size = std::min(kBlock, count - done);
    for (int64_t i = 0; i < (size + index % 2 + 1) / 2; ++i) {
      outputs[i] = output_at(key, (index + done) / 2 + i);
    }
    static_assert(std::endian::native == std::endian::little);
    std::memcpy(halves.data(), reinterpret_cast<const char*>(outputs.data()) + index % 2 * 4,
                size * 4);
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) {
      const T factor = halves[i] <= highest ? kept : dropped;
      out[done + i] = in != nullptr ? static_cast<T>(in[done + i] * factor) : factor;
    }
  }
}

/// Calls `visit(first, count, index)` for each stretch of elements with consecutive indices.
template <class Visit>
void for_stretches(int64_t elements, const Levels& levels, Visit visit) {
  at::parallel_for(0, elements, kGrain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      int64_t index = begin;
      int64_t count = end - begin;
      for (const Runs& runs : levels) {
        const int64_t within = index % runs.length;
        count = std::min(count, runs.length - within);
        index = runs.first + index / runs.length * runs.stride + within;
      }
      visit(begin, count, index);
      begin += count;
    }
  });
}

// The same by ATen's operators, and so on any device.

at::Tensor shift_right(const at::Tensor& bits, int places) {
  return bits.bitwise_right_shift(places).bitwise_and_(
      static_cast<int64_t>(~uint64_t{0} >> places));
}

/// Turns indices into their outputs, in place.
at::Tensor outputs_at(uint64_t key, const at::Tensor& z) {
  z.add_(1).mul_(static_cast<int64_t>(kIncrement)).add_(static_cast<int64_t>(key));
  z.bitwise_xor_(shift_right(z, 30)).mul_(static_cast<int64_t>(kFirstMultiplier));
  z.bitwise_xor_(shift_right(z, 27)).mul_(static_cast<int64_t>(kSecondMultiplier));
  return z.bitwise_xor_(shift_right(z, 31));
}

/// Fills `flat` with `convert` of its elements' indices. Those are wide, so it goes in parts.
template <class Convert>
void fill_portably(const at::Tensor& flat, const Levels& levels, Convert convert) {
  const int64_t step = (flat.numel() + kPortableParts - 1) / kPortableParts;
  for (int64_t begin = 0; begin < flat.numel(); begin += step) {
    const int64_t end = std::min(begin + step, flat.numel());
    const at::Tensor indices = at::arange(begin, end, flat.options().dtype(at::kLong));
    int64_t extent = flat.numel();  // No index reaches this.
    for (const Runs& runs : levels) {
      if (runs.length < extent) {
        indices.add_(indices.div(runs.length, "floor"), runs.stride - runs.length);
      }
      indices.add_(runs.first);
      extent = runs.first + (extent - 1) / runs.length * runs.stride + runs.length;
    }
    flat.slice(0, begin, end).copy_(convert(indices));
  }
}

/// Fills a float or double tensor from the open interval (0, 1).
void draw_unit(const at::Tensor& flat, uint64_t key, const Levels& levels, bool portable) {
  AT_DISPATCH_FLOATING_TYPES(flat.scalar_type(), "draw", [&] {
    if (portable) {
      fill_portably(flat, levels, [&](const at::Tensor& indices) {
        return shift_right(outputs_at(key, indices), 64 - kUnitBits<scalar_t>);
      });
      flat.add_(0.5).mul_(std::ldexp(1.0, -kUnitBits<scalar_t>));
      return;
    }
    auto* out = flat.mutable_data_ptr<scalar_t>();
    for_stretches(flat.numel(), levels, [&](int64_t first, int64_t count, int64_t index) {
      fill_unit(out + first, count, key, index);
    });
  });
}

template <class T>
void fill_bernoulli(const at::Tensor& flat, uint64_t key, const Levels& levels, int64_t threshold) {
  T* out = flat.mutable_data_ptr<T>();
  for_stretches(flat.numel(), levels, [&](int64_t first, int64_t count, int64_t index) {
    mask<T>(out + first, nullptr, count, key, index, threshold, 1, 0);
  });
}

void draw_bernoulli(const at::Tensor& flat, uint64_t key, const Levels& levels, double p,
                    bool portable) {
  const int64_t threshold = threshold_of(p);
  if (portable) {
    fill_portably(flat, levels, [&](const at::Tensor& indices) {
      const at::Tensor places = indices.bitwise_and(1).mul_(32);
      const at::Tensor outputs = outputs_at(key, indices.bitwise_right_shift_(1));
      return outputs.bitwise_right_shift_(places).bitwise_and_(int64_t{UINT32_MAX}).lt(threshold);
    });
  } else if (flat.scalar_type() == at::kFloat) {
    fill_bernoulli<float>(flat, key, levels, threshold);
  } else if (flat.scalar_type() == at::kDouble) {
    fill_bernoulli<double>(flat, key, levels, threshold);
  } else {
    const at::Tensor bytes = at::empty(flat.sizes(), flat.options().dtype(at::kByte));
    fill_bernoulli<uint8_t>(bytes, key, levels, threshold);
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

/// `window` has {first, length, stride} for each cut that made this piece, from the outermost.
at::Tensor draw_kernel(const at::Tensor& self, const at::Scalar& key, int64_t kind, double a,
                       double b, at::IntArrayRef window, bool portable) {
  if (self.is_meta() || self.numel() == 0) {
    return self;
  }
  TORCH_CHECK(self.is_non_overlapping_and_dense(), "wholebatch::draw_: expected a dense tensor");
  const at::Tensor flat = self.as_strided({self.numel()}, {1});
  const Levels levels = levels_of(self, window);
  const auto seed = static_cast<uint64_t>(key.toLong());
  const auto distribution = static_cast<Distribution>(kind);
  portable = portable || !self.is_cpu();
  if (distribution == Distribution::Bernoulli) {
    draw_bernoulli(flat, seed, levels, a, portable);
    return self;
  }
  const bool wide = self.scalar_type() == at::kDouble || distribution == Distribution::Integer;
  const auto dtype = wide ? at::kDouble : at::kFloat;
  const at::Tensor unit =
      dtype == self.scalar_type() ? flat : at::empty(flat.sizes(), flat.options().dtype(dtype));
  draw_unit(unit, seed, levels, portable);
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

void drop(const at::Tensor& result, const at::Tensor& input, int64_t key, double keep,
          double divisor, at::IntArrayRef window) {
  if (result.numel() == 0) {
    return;
  }
  const bool is_aligned = conforms(input, geometry_of(result), element_of(result));
  const at::Tensor& source = is_aligned ? input : result.copy_(input);
  AT_DISPATCH_FLOATING_TYPES(result.scalar_type(), "drop", [&] {
    auto* out = result.mutable_data_ptr<scalar_t>();
    const auto* in = source.const_data_ptr<scalar_t>();
    const auto by = static_cast<scalar_t>(divisor);
    for_stretches(result.numel(), levels_of(result, window),
                  [&](int64_t first, int64_t count, int64_t index) {
                    mask(out + first, in + first, count, static_cast<uint64_t>(key), index,
                         threshold_of(keep), 1 / by, 0 / by);
                  });
  });
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def(
      "draw_(Tensor(a!) self, Scalar key, int distribution, float a, float b, int[] window, "
      "bool portable) -> Tensor(a!)");
  library.impl("draw_", c10::DispatchKey::CompositeExplicitAutograd, draw_kernel);
}

}  // namespace wholebatch::ops
