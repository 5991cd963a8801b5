// Batch norm as a statistic and its application, in each direction. Every kernel subtracts the
// mean before it scales, which keeps float32 accurate when the mean dwarfs the spread.

#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "aten/internals.h"
#include "kernels/channels.h"
#include "kernels/ops.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;

/// A vector of channels, shaped to broadcast against `input`.
Tensor per_channel(const Tensor& vector, const Tensor& input) {
  std::vector<int64_t> sizes(input.dim(), 1);
  sizes[1] = input.size(1);
  return vector.reshape(sizes);
}

std::vector<int64_t> other_dims(const Tensor& input) {
  std::vector<int64_t> dims{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    dims.push_back(dim);
  }
  return dims;
}

Tensor like(const Tensor& input) {
  return at::empty_like(input, input.options(), input.suggest_memory_format());
}

bool loops_suit(const Tensor& input, const Tensor& mean) {
  return Planes::suit(input) && mean.scalar_type() == input.scalar_type() && mean.is_cpu() &&
         mean.numel() == input.size(1);
}

/// As ATen's halves take a tensor like `input`, and a vector.
Tensor formatted(const Tensor& tensor, const Tensor& input) {
  return tensor.contiguous(input.suggest_memory_format());
}

OptionalTensor like_mean(const OptionalTensor& vector, const Tensor& mean) {
  return present(vector) ? std::optional(vector.value().to(mean.scalar_type()).contiguous())
                         : std::nullopt;
}

/// The vector as the loops read it.
Tensor dense(const Tensor& vector, const Tensor& mean) {
  TORCH_CHECK(vector.sizes() == mean.sizes() && vector.is_cpu(), "batch_norm: channels differ");
  return vector.to(mean.scalar_type()).contiguous();
}

template <class T>
WHOLEBATCH_VECTORISED void normalise(T* out, const T* x, int64_t count, T mean, T scale, T shift) {
  for (int64_t i = 0; i < count; ++i) {
    out[i] = (x[i] - mean) * scale + shift;
  }
}

template <class T>
WHOLEBATCH_VECTORISED void project(T* out, const T* grad, const T* x, int64_t count, T mean,
                                   T slope, T shift, T scale) {
  for (int64_t i = 0; i < count; ++i) {
    out[i] = (grad[i] - shift - (x[i] - mean) * slope) * scale;
  }
}

template <class T>
WHOLEBATCH_VECTORISED void add_products(const T* grad, const T* x, Planes planes, T mean,
                                        double& products, double& sum) {
  for (int64_t row = 0; row < planes.rows; ++row) {
    const int64_t start = planes.offset(row, 0);
    T first = 0;
    T second = 0;
#pragma omp simd reduction(+ : first, second)
    for (int64_t i = start; i < start + planes.plane; ++i) {
      first += grad[i] * (x[i] - mean);
      second += grad[i];
    }
    products += first;
    sum += second;
  }
}

std::tuple<Tensor, Tensor> statistics_kernel(const Tensor& moments, double eps,
                                             at::ScalarType dtype) {
  if (moments.is_meta()) {
    const auto empty = [&] {
      return at::empty(moments.sizes().slice(1), moments.options().dtype(dtype));
    };
    return {empty(), empty()};
  }
  return {moments[1].to(dtype, /*non_blocking=*/false, /*copy=*/true),
          (moments[2] / moments[0]).add_(eps).rsqrt_().to(dtype)};
}

void track_kernel(const Tensor& running_mean, const Tensor& running_var, const Tensor& moments,
                  double momentum) {
  running_mean.copy_(moments[1] * momentum + running_mean * (1 - momentum));
  running_var.copy_(moments[2] / (moments[0] - 1) * momentum + running_var * (1 - momentum));
}

Tensor apply_kernel(const Tensor& input, const Tensor& mean, const Tensor& invstd,
                    const OptionalTensor& weight, const OptionalTensor& bias) {
  if (input.is_meta()) {
    return like(input);
  }
  if (has_aten_halves(input.device())) {
    return at::batch_norm_elemt(formatted(input, input), like_mean(weight, mean),
                                like_mean(bias, mean), mean.contiguous(), invstd.contiguous(), 0);
  }
  const Tensor scale = present(weight) ? invstd * weight.value() : invstd;
  const Tensor shift = present(bias) ? bias.value() : at::zeros_like(mean);
  if (!loops_suit(input, mean)) {
    const Tensor centred = input - per_channel(mean, input);
    return centred.mul_(per_channel(scale, input))
        .add_(per_channel(shift, input))
        .to(input.scalar_type());
  }
  Tensor out = at::empty(input.sizes(), input.options());
  const std::array vectors{dense(mean, mean), dense(scale, mean), dense(shift, mean)};
  AT_DISPATCH_FLOATING_TYPES(input.scalar_type(), "batch_norm_apply", [&] {
    const Planes planes(input);
    auto* y = out.mutable_data_ptr<scalar_t>();
    const auto* x = input.const_data_ptr<scalar_t>();
    const auto* means = vectors[0].const_data_ptr<scalar_t>();
    const auto* scales = vectors[1].const_data_ptr<scalar_t>();
    const auto* shifts = vectors[2].const_data_ptr<scalar_t>();
    planes.for_planes([&](int64_t at, int64_t c) {
      normalise(y + at, x + at, planes.plane, means[c], scales[c], shifts[c]);
    });
  });
  return out;
}

std::tuple<Tensor, Tensor> sums_kernel(const Tensor& grad, const Tensor& input, const Tensor& mean,
                                       const Tensor& invstd) {
  Tensor products = at::empty(mean.sizes(), mean.options());
  Tensor sums = at::empty(mean.sizes(), mean.options());
  if (input.is_meta()) {
    return {products, sums};
  }
  if (has_aten_halves(input.device())) {
    std::tie(sums, products, std::ignore, std::ignore) = at::batch_norm_backward_reduce(
        formatted(grad, input), formatted(input, input), mean.contiguous(), invstd.contiguous(),
        std::nullopt, /*input_g=*/true, /*weight_g=*/false, /*bias_g=*/false);
    return {products.mul_(invstd), sums};
  }
  if (!loops_suit(input, mean) || grad.sizes() != input.sizes()) {
    const auto dims = other_dims(input);
    return {(input - per_channel(mean, input)).mul_(grad).sum(dims).mul_(invstd),
            grad.sum(dims, /*keepdim=*/false, mean.scalar_type())};
  }
  const Tensor dense_grad = grad.contiguous();
  const Tensor means = dense(mean, mean);
  AT_DISPATCH_FLOATING_TYPES(input.scalar_type(), "batch_norm_sums", [&] {
    const Planes planes(input);
    planes.for_channels([&](int64_t c) {
      double product = 0;
      double sum = 0;
      add_products(dense_grad.const_data_ptr<scalar_t>() + planes.offset(0, c),
                   input.const_data_ptr<scalar_t>() + planes.offset(0, c), planes,
                   means.const_data_ptr<scalar_t>()[c], product, sum);
      products.mutable_data_ptr<scalar_t>()[c] = static_cast<scalar_t>(product);
      sums.mutable_data_ptr<scalar_t>()[c] = static_cast<scalar_t>(sum);
    });
  });
  return {products.mul_(invstd), sums};
}

Tensor input_grad_kernel(const Tensor& grad, const Tensor& input, const Tensor& mean,
                         const Tensor& invstd, const OptionalTensor& weight,
                         const Tensor& weight_sum, const Tensor& bias_sum, int64_t count) {
  if (input.is_meta()) {
    return like(input);
  }
  if (has_aten_halves(input.device())) {
    // It takes counts of 32 bits, so it gets means and a count of one.
    return at::batch_norm_backward_elemt(
        formatted(grad, input), formatted(input, input), mean.contiguous(), invstd.contiguous(),
        like_mean(weight, mean), bias_sum / count, (weight_sum / invstd).div_(count),
        at::ones({1}, input.options().dtype(at::kInt)));
  }
  const Tensor scale = present(weight) ? invstd * weight.value() : invstd;
  const Tensor slope = weight_sum * invstd / count;
  const Tensor shift = bias_sum / count;
  if (!loops_suit(input, mean) || grad.sizes() != input.sizes()) {
    const Tensor out = (input - per_channel(mean, input)).mul_(per_channel(-slope, input));
    out.add_(grad).sub_(per_channel(shift, input)).mul_(per_channel(scale, input));
    return out.to(input.scalar_type());
  }
  Tensor out = at::empty(input.sizes(), input.options());
  const Tensor dense_grad = grad.contiguous();
  const std::array vectors{dense(mean, mean), dense(slope, mean), dense(shift, mean),
                           dense(scale, mean)};
  AT_DISPATCH_FLOATING_TYPES(input.scalar_type(), "batch_norm_input_grad", [&] {
    const Planes planes(input);
    auto* dx = out.mutable_data_ptr<scalar_t>();
    const auto* dy = dense_grad.const_data_ptr<scalar_t>();
    const auto* x = input.const_data_ptr<scalar_t>();
    const auto* means = vectors[0].const_data_ptr<scalar_t>();
    const auto* slopes = vectors[1].const_data_ptr<scalar_t>();
    const auto* shifts = vectors[2].const_data_ptr<scalar_t>();
    const auto* scales = vectors[3].const_data_ptr<scalar_t>();
    planes.for_planes([&](int64_t at, int64_t c) {
      project(dx + at, dy + at, x + at, planes.plane, means[c], slopes[c], shifts[c], scales[c]);
    });
  });
  return out;
}

}  // namespace

bool has_aten_halves(at::Device device) {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::batch_norm_elemt", "");
  return !device.is_meta() && has_kernel(op, device.type());
}

std::tuple<Tensor, Tensor> batch_norm_statistics(const Tensor& moments, double eps,
                                                 at::ScalarType dtype) {
  static const auto op = find_op("wholebatch::batch_norm_statistics", statistics_kernel);
  return op.call(moments, eps, dtype);
}

void batch_norm_track(const Tensor& running_mean, const Tensor& running_var, const Tensor& moments,
                      double momentum) {
  static const auto op = find_op("wholebatch::batch_norm_track_", track_kernel);
  op.call(running_mean, running_var, moments, momentum);
}

Tensor batch_norm_apply(const Tensor& input, const Tensor& mean, const Tensor& invstd,
                        const OptionalTensor& weight, const OptionalTensor& bias) {
  static const auto op = find_op("wholebatch::batch_norm_apply", apply_kernel);
  return op.call(input, mean, invstd, weight, bias);
}

std::tuple<Tensor, Tensor> batch_norm_sums(const Tensor& grad, const Tensor& input,
                                           const Tensor& mean, const Tensor& invstd) {
  static const auto op = find_op("wholebatch::batch_norm_sums", sums_kernel);
  return op.call(grad, input, mean, invstd);
}

Tensor batch_norm_input_grad(const Tensor& grad, const Tensor& input, const Tensor& mean,
                             const Tensor& invstd, const OptionalTensor& weight,
                             const Tensor& weight_sum, const Tensor& bias_sum, int64_t count) {
  static const auto op = find_op("wholebatch::batch_norm_input_grad", input_grad_kernel);
  return op.call(grad, input, mean, invstd, weight, weight_sum, bias_sum, count);
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def(
      "batch_norm_statistics(Tensor moments, float eps, ScalarType dtype) -> (Tensor, Tensor)");
  library.def(
      "batch_norm_track_(Tensor(a!) running_mean, Tensor(b!) running_var, Tensor moments, "
      "float momentum) -> ()");
  library.def(
      "batch_norm_apply(Tensor input, Tensor mean, Tensor invstd, Tensor? weight, Tensor? bias) "
      "-> Tensor");
  library.def(
      "batch_norm_sums(Tensor grad, Tensor input, Tensor mean, Tensor invstd) -> (Tensor, Tensor)");
  library.def(
      "batch_norm_input_grad(Tensor grad, Tensor input, Tensor mean, Tensor invstd, Tensor? "
      "weight, "
      "Tensor weight_sum, Tensor bias_sum, int count) -> Tensor");
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.impl("batch_norm_statistics", kAnyDevice, statistics_kernel);
  library.impl("batch_norm_track_", kAnyDevice, track_kernel);
  library.impl("batch_norm_apply", kAnyDevice, apply_kernel);
  library.impl("batch_norm_sums", kAnyDevice, sums_kernel);
  library.impl("batch_norm_input_grad", kAnyDevice, input_grad_kernel);
}

}  // namespace wholebatch::ops
