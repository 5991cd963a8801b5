// Softmax and its kin, a row at a time while the row is in the cache.

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/direct.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// e^x within two units in the last place, in a form that compilers vectorise. Its range is the
/// normal numbers times 2^-kLowering, less the highest power of two. Beyond, it is zero or
/// infinite.
template <class T, int kLowering = 0>
[[gnu::always_inline]] inline T exponential(T x) {
  using Limits = std::numeric_limits<T>;
  using Bits = std::conditional_t<std::is_same_v<T, float>, uint32_t, uint64_t>;
  constexpr int kDegree = std::is_same_v<T, float> ? 7 : 13;
  constexpr int kMantissa = Limits::digits - 1;
  constexpr T kLn2 = std::numbers::ln2_v<T>;
  // ln 2 in two parts, of which the first has so few bits that its multiples are exact.
  constexpr T kLn2High = 0x1.63p-1;  // NOLINT(modernize-use-std-numbers)
  constexpr auto kLn2Low = static_cast<T>(-2.121944400546905827679e-4);
  // Adding this rounds to an integer, and leaves the exponent field of its power in the low bits.
  constexpr auto kRounder =
      static_cast<T>((Bits{3} << (kMantissa - 1)) + Limits::max_exponent - 1 + kLowering);

  const T shifted = x * std::numbers::log2e_v<T> + kRounder;
  const T twos = shifted - kRounder;
  const T rest = x - twos * kLn2High - twos * kLn2Low;
  constexpr auto kTaylor = [] {
    std::array<T, kDegree + 1> terms{1};
    for (int i = 1; i <= kDegree; ++i) {
      terms[i] = terms[i - 1] / static_cast<T>(i);
    }
    return terms;
  }();
  T series = kTaylor[kDegree];
#pragma GCC unroll 13
  for (int i = kDegree - 1; i >= 0; --i) {
    series = series * rest + kTaylor[i];
  }
  const T power = std::bit_cast<T>(std::bit_cast<Bits>(shifted) << kMantissa);
  const T value = series * power * (T{1} / (uint64_t{1} << kLowering));
  const T bounded = x > (Limits::max_exponent - 1 - kLowering) * kLn2 ? kInfinity<T> : value;
  return x < (Limits::min_exponent - 1 - kLowering) * kLn2 ? T{0} : bounded;
}

/// Combines `term(i)` for all i below `count`, in several independent chains.
template <class T, class Term, class Combine>
[[gnu::always_inline]] inline T reduce(int64_t count, T identity, Term term, Combine combine) {
  constexpr int64_t kChains = 64 / sizeof(T);
  std::array<T, kChains> chains;  // NOLINT(*-member-init)
  chains.fill(identity);
  int64_t done = 0;
  for (; done + kChains <= count; done += kChains) {
#pragma omp simd
    for (int64_t i = 0; i < kChains; ++i) {
      chains[i] = combine(chains[i], term(done + i));
    }
  }
  if (count < kChains) {
    for (; done < count; ++done) {
      identity = combine(identity, term(done));
    }
    return identity;
  }
  // The last stretch overlaps the one before it.
  const auto seen = static_cast<int32_t>(kChains - (count - done));
#pragma omp simd
  for (int32_t i = 0; i < kChains; ++i) {
    const T value = term(count - kChains + i);
    chains[i] = combine(chains[i], i < seen ? identity : value);
  }
#pragma GCC unroll 4
  for (int64_t half = kChains / 2; half > 0; half /= 2) {
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
      chains[i] = combine(chains[i], chains[i + half]);
    }
  }
  return chains[0];
}

/// Long sums are taken in stretches, so that their error grows no faster than ATen's.
template <class T, class Term>
[[gnu::always_inline]] inline T sum(int64_t count, Term term) {
  constexpr int64_t kStretch = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kStretch) {
    const auto shifted = [&](int64_t i) __attribute__((always_inline)) { return term(first + i); };
    total += reduce(std::min(kStretch, count - first), T{0}, shifted, std::plus<>());
  }
  return static_cast<T>(total);
}

/// It passes over NaN, which then shows in the sum.
template <class T>
[[gnu::always_inline]] inline T largest(const T* row, int64_t width) {
  return reduce(
      width, -kInfinity<T>, [&](int64_t i) { return row[i]; },
      [](T a, T b) { return b > a ? b : a; });
}

template <class T>
WHOLEBATCH_VECTORISED void softmax_rows(T* out, const T* in, int64_t rows, int64_t width,
                                        bool safe) {
  for (int64_t first = 0; first < rows * width; first += width) {
    const T top = largest(in + first, width);
    const T shift = safe && top == -kInfinity<T> ? T{0} : top;
#pragma omp simd
    for (int64_t i = first; i < first + width; ++i) {
      out[i] = in[i] - shift;
    }
  }
#pragma omp simd
  for (int64_t i = 0; i < rows * width; ++i) {
    // A subnormal probability must not become zero, since its logarithm is finite.
    out[i] = exponential<T, std::numeric_limits<T>::digits + 1>(out[i]);
  }
  for (T* row = out; row < out + rows * width; row += width) {
    const T total = sum<T>(width, [&](int64_t i) { return row[i]; });
    const T scale = total == 0 ? T{0} : 1 / total;
    for (int64_t i = 0; i < width; ++i) {
      row[i] *= scale;
    }
  }
}

template <class T>
WHOLEBATCH_VECTORISED void log_softmax_row(T* out, const T* in, int64_t width) {
  const T top = largest(in, width);
  const auto term = [&](int64_t i)
                        __attribute__((always_inline)) { return exponential(in[i] - top); };
  const T log_total = std::log(sum<T>(width, term));
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    out[i] = in[i] - top - log_total;
  }
}

template <class T>
WHOLEBATCH_VECTORISED void backward_row(T* out, const T* grad, const T* output, int64_t width) {
  const T along = sum<T>(width, [&](int64_t i) { return grad[i] * output[i]; });
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    out[i] = (grad[i] - along) * output[i];
  }
}

template <class T>
WHOLEBATCH_VECTORISED void log_backward_row(T* out, const T* grad, const T* output, int64_t width) {
  const T total = sum<T>(width, [&](int64_t i) { return grad[i]; });
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    out[i] = grad[i] - exponential(output[i]) * total;
  }
}

template <class T>
WHOLEBATCH_VECTORISED void scale_probabilities(T* out, const T* output, int64_t width, T scale) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    out[i] = exponential(output[i]) * scale;
  }
}

/// Calls `visit(first, count)` for groups of rows that fit the cache, on several threads.
template <class Visit>
void for_row_groups(const Tensor& tensor, Visit visit) {
  constexpr int64_t kGroupElements = 2048;
  const int64_t width = tensor.size(-1);
  const int64_t group = kGroupElements / width + 1;
  at::parallel_for(0, tensor.numel() / width, kGrain / 4 / width + 1,
                   [&](int64_t row, int64_t end) {
                     for (; row < end; row += group) {
                       visit(row, std::min(group, end - row));
                     }
                   });
}

template <class Visit>
void for_rows(const Tensor& tensor, Visit visit) {
  for_row_groups(tensor, [&](int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) {
      visit(row);
    }
  });
}

}  // namespace

void softmax(const Tensor& result, const Tensor& input, Softmax kind) {
  const int64_t width = result.size(-1);
  AT_DISPATCH_FLOATING_TYPES(result.scalar_type(), "softmax", [&] {
    auto* out = result.mutable_data_ptr<scalar_t>();
    const auto* in = input.const_data_ptr<scalar_t>();
    if (kind == Softmax::Log) {
      for_rows(result,
               [&](int64_t row) { log_softmax_row(out + row * width, in + row * width, width); });
    } else {
      for_row_groups(result, [&](int64_t row, int64_t count) {
        softmax_rows(out + row * width, in + row * width, count, width, kind == Softmax::Safe);
      });
    }
  });
}

void softmax_backward(const Tensor& result, const Tensor& grad, const Tensor& output,
                      Softmax kind) {
  const int64_t width = result.size(-1);
  AT_DISPATCH_FLOATING_TYPES(result.scalar_type(), "softmax_backward", [&] {
    auto* out = result.mutable_data_ptr<scalar_t>();
    const auto* grads = grad.const_data_ptr<scalar_t>();
    const auto* outputs = output.const_data_ptr<scalar_t>();
    for_rows(result, [&](int64_t row) {
      const int64_t first = row * width;
      if (kind == Softmax::Log) {
        log_backward_row(out + first, grads + first, outputs + first, width);
      } else {
        backward_row(out + first, grads + first, outputs + first, width);
      }
    });
  });
}

void cross_entropy_backward(const Tensor& result, const Tensor& log_probabilities,
                            const Tensor& labels, const Tensor& label_grads) {
  const int64_t width = result.size(-1);
  AT_DISPATCH_FLOATING_TYPES(result.scalar_type(), "cross_entropy_backward", [&] {
    auto* out = result.mutable_data_ptr<scalar_t>();
    const auto* outputs = log_probabilities.const_data_ptr<scalar_t>();
    const auto* places = labels.const_data_ptr<int64_t>();
    const auto* grads = label_grads.const_data_ptr<scalar_t>();
    for_rows(result, [&](int64_t row) {
      const int64_t first = row * width;
      if (places[row] >= 0) {
        scale_probabilities(out + first, outputs + first, width, -grads[row]);
        if (places[row] < width) {
          out[first + places[row]] += grads[row];
        }
      } else {  // A row of log-softmax is NaN throughout or nowhere.
        std::fill_n(out + first, width, std::isnan(outputs[first]) ? outputs[first] : 0);
      }
    });
  });
}

}  // namespace wholebatch::ops
