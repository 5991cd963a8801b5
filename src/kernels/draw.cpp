// Counter-based random numbers: the loops of the CPU, and the launch of a GPU's kernel. Both give
// the numbers that draw_element.h defines.

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include <bit>
#include <cstring>
#include <limits>
#include <numbers>

#include "aten/tensor_type.h"
#include "draw_element_text.h"
#include "kernels/cuda_kernel.h"
#include "kernels/direct.h"
#include "kernels/ops.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

/// The cuts that lead from a piece out to the full tensor, from the innermost.
using Levels = c10::SmallVector<Runs, Draw::kMostLevels>;

Levels levels_of(const at::Tensor& tensor, at::IntArrayRef window) {
  TORCH_CHECK(window.size() % 3 == 0 && window.size() / 3 <= Draw::kMostLevels,
              "wholebatch: bad window");
  Levels levels;
  for (size_t end = window.size(); end > 0; end -= 3) {
    const Runs runs{window[end - 3], window[end - 2], window[end - 1]};
    TORCH_CHECK(runs.length > 0, "wholebatch: bad window");
    if (runs.first != 0 || runs.length != runs.stride) {
      levels.push_back(runs);
    }
  }
  TORCH_CHECK(levels.empty() || tensor.numel() % levels[0].length == 0, "wholebatch: bad window");
  return levels;
}

template <class T>
WHOLEBATCH_VECTORISED void fill_unit(T* out, int64_t count, uint64_t key, int64_t index) {
  for (int64_t i = 0; i < count; ++i) {
    out[i] = unit_at<T>(key, index + i);
  }
}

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

/// Fills a float or double tensor from the open interval (0, 1).
void draw_unit(const at::Tensor& flat, uint64_t key, const Levels& levels) {
  AT_DISPATCH_FLOATING_TYPES(flat.scalar_type(), "draw", [&] {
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

void draw_bernoulli(const at::Tensor& flat, uint64_t key, const Levels& levels, double p) {
  const int64_t threshold = threshold_of(p);
  if (flat.scalar_type() == at::kFloat) {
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

/// A tensor of this dtype and size, which is `flat` itself if that has the dtype.
at::Tensor buffer_for(const at::Tensor& flat, at::ScalarType dtype) {
  return dtype == flat.scalar_type() ? flat : at::empty(flat.sizes(), flat.options().dtype(dtype));
}

void draw_by_loops(const at::Tensor& flat, const Draw& draw, const Levels& levels) {
  if (draw.distribution == Distribution::Bernoulli) {
    draw_bernoulli(flat, draw.key, levels, draw.a);
    return;
  }
  const at::Tensor unit = buffer_for(flat, draw.is_wide ? at::kDouble : at::kFloat);
  draw_unit(unit, draw.key, levels);
  transform_unit(unit, draw.distribution, draw.a, draw.b);
  flat.copy_(unit);
  if (draw.distribution == Distribution::Uniform) {
    flat.masked_fill_(flat.eq(draw.b), draw.a);  // Rounding must not reach the open end.
  }
}

/// With one launch, and another to convert the dtype. False if the device has no such kernel.
bool draw_by_element(const at::Tensor& flat, Draw draw) {
  static auto& kernel = *new CudaKernel(kDrawElementText, "wholebatch_draw");
  const at::ScalarType real = draw.is_wide ? at::kDouble : at::kFloat;
  const at::Tensor buffer =
      buffer_for(flat, draw.distribution == Distribution::Bernoulli ? at::kBool : real);
  void* out = buffer.mutable_data_ptr();
  std::array<void*, 2> arguments{&draw, static_cast<void*>(&out)};
  if (flat.is_cpu()) {
    for (int64_t place = 0; place < draw.count; ++place) {
      draw_element(draw, out, place);
    }
  } else if (!flat.is_cuda() || !kernel.launch(flat.device(), draw.count, arguments)) {
    return false;
  }
  flat.copy_(buffer);
  return true;
}

template <class Narrow>
void note_precision(Draw& draw) {
  draw.digits = std::numeric_limits<Narrow>::digits;
  draw.least_exponent = std::numeric_limits<Narrow>::min_exponent - 1;
}

/// `window` has {first, length, stride} for each cut that made this piece, from the outermost.
/// With `as_gpu` a CPU takes the GPU's arithmetic, so that tests can compare the two.
at::Tensor draw_kernel(const at::Tensor& self, const at::Scalar& key, int64_t kind, double a,
                       double b, at::IntArrayRef window, bool as_gpu) {
  if (self.is_meta() || self.numel() == 0) {
    return self;
  }
  TORCH_CHECK(self.is_non_overlapping_and_dense(), "wholebatch::draw_: expected a dense tensor");
  const at::Tensor flat = self.as_strided({self.numel()}, {1});
  const Levels levels = levels_of(self, window);
  const auto distribution = static_cast<Distribution>(kind);
  Draw draw{.key = static_cast<uint64_t>(key.toLong()),
            .count = self.numel(),
            .a = a,
            .b = b,
            .depth = static_cast<int32_t>(levels.size()),
            .distribution = distribution,
            .is_wide = self.scalar_type() == at::kDouble || distribution == Distribution::Integer};
  std::ranges::copy(levels, std::begin(draw.levels));
  if (self.scalar_type() == at::kHalf) {
    note_precision<at::Half>(draw);
  } else if (self.scalar_type() == at::kBFloat16) {
    note_precision<at::BFloat16>(draw);
  }
  if ((self.is_cpu() && !as_gpu) || !draw_by_element(flat, draw)) {
    const at::Tensor host = self.is_cpu() ? flat : at::empty(flat.sizes(), flat.dtype());
    draw_by_loops(host, draw, levels);
    flat.copy_(host);
  }
  return self;
}

}  // namespace

float erfinv(float value) { return at::scalar_tensor(value, at::kFloat).erfinv_().item<float>(); }
double erfinv(double value) {
  return at::scalar_tensor(value, at::kDouble).erfinv_().item<double>();
}
float natural_log(float value) { return at::scalar_tensor(value, at::kFloat).log_().item<float>(); }
double natural_log(double value) {
  return at::scalar_tensor(value, at::kDouble).log_().item<double>();
}

void draw(const at::Tensor& self, int64_t key, Distribution distribution, double a, double b) {
  static const auto op = find_op("wholebatch::draw_", draw_kernel);
  op.call(self, key, static_cast<int64_t>(distribution), a, b, {}, false);
}

void draw_mask_into(const at::Tensor& mask, int64_t key, double keep, at::IntArrayRef window) {
  draw_kernel(mask, key, static_cast<int64_t>(Distribution::Bernoulli), keep, 0, window, false);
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
      "bool as_gpu) -> Tensor(a!)");
  library.impl("draw_", c10::DispatchKey::CompositeExplicitAutograd, draw_kernel);
}

}  // namespace wholebatch::ops
