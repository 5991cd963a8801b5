// Softmax and the normalisation layers as a statistic and its application, for when the dimensions
// that they work along are cut.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/sub.h>
#include <torch/library.h>

#include <limits>

#include "kernels/ops.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

at::TensorOptions wide_options(const Tensor& input) {
  return input.options().dtype(at::toOpMathType(input.scalar_type()));
}

std::vector<int64_t> reduced_sizes(const Tensor& input, at::IntArrayRef dims) {
  std::vector<int64_t> sizes = input.sizes().vec();
  for (const int64_t dim : dims) {
    sizes.at(dim) = 1;
  }
  return sizes;
}

/// What to subtract from a row so that its terms are 0, and not NaN, if all are minus infinity.
Tensor shift_for(const Tensor& largest) {
  return largest.masked_fill(largest.eq(kMinusInfinity), 0);
}

Tensor exponentials_kernel(const Tensor& self, int64_t dim) {
  if (self.is_meta()) {
    std::vector<int64_t> sizes = reduced_sizes(self, dim);
    sizes.insert(sizes.begin(), 2);
    return at::empty(sizes, self.options().dtype(at::kDouble));
  }
  const Tensor largest = self.amax(dim, /*keepdim=*/true).to(wide_options(self));
  const Tensor sums = (self - shift_for(largest)).exp_().sum(dim, /*keepdim=*/true);
  return at::stack({largest, sums}).to(at::kDouble).contiguous();
}

Tensor apply_softmax_kernel(const Tensor& self, const Tensor& exponentials, int64_t kind) {
  Tensor result = at::empty(self.sizes(), wide_options(self));
  if (self.is_meta()) {
    return result;
  }
  const Tensor largest = exponentials[0].to(result.scalar_type());
  const Tensor sums = exponentials[1].to(result.scalar_type());
  switch (static_cast<Softmax>(kind)) {
    case Softmax::Log:
      return at::sub_out(result, self, largest).sub_(sums.log());
    case Softmax::Safe:
      return at::sub_out(result, self, shift_for(largest)).exp_().div_(sums.clamp_min(1));
    case Softmax::Plain:
      break;
  }
  return at::sub_out(result, self, largest).exp_().div_(sums);
}

/// A fresh contiguous tensor, in at least single precision.
Tensor standardised(const Tensor& input, const Tensor& mean, const Tensor& rstd) {
  Tensor result = at::empty(input.sizes(), wide_options(input));
  return at::sub_out(result, input, mean.to(result.scalar_type())).mul_(rstd);
}

Tensor normalise_kernel(const Tensor& input, const Tensor& mean, const Tensor& rstd,
                        const OptionalTensor& weight, const OptionalTensor& bias) {
  if (input.is_meta()) {
    return at::empty(input.sizes(), wide_options(input));
  }
  Tensor result = standardised(input, mean, rstd);
  if (present(weight)) {
    result.mul_(weight.value());
  }
  return present(bias) ? result.add_(bias.value()) : result;
}

std::tuple<Tensor, Tensor> norm_sums_kernel(const Tensor& grad, const Tensor& input,
                                            const Tensor& mean, const Tensor& rstd,
                                            const OptionalTensor& weight, at::IntArrayRef dims) {
  const std::vector<int64_t> sizes = reduced_sizes(input, dims);
  Tensor along = at::empty(sizes, wide_options(input));
  Tensor sum = at::empty(sizes, wide_options(input));
  if (!input.is_meta()) {
    const Tensor wide = grad.to(wide_options(input));
    const Tensor scaled = present(weight) ? wide * weight.value() : wide;
    along.copy_(standardised(input, mean, rstd).mul_(scaled).sum_to_size(sizes));
    sum.copy_(scaled.sum_to_size(sizes));
  }
  return {along, sum};
}

Tensor norm_input_grad_kernel(const Tensor& grad, const Tensor& input, const Tensor& mean,
                              const Tensor& rstd, const OptionalTensor& weight, const Tensor& along,
                              const Tensor& sum, int64_t count) {
  if (input.is_meta()) {
    return at::empty(input.sizes(), wide_options(input));
  }
  const Tensor result = standardised(input, mean, rstd).mul_(along / -count).sub_(sum / count);
  return (present(weight) ? result.addcmul_(grad, weight.value()) : result.add_(grad)).mul_(rstd);
}

}  // namespace

Tensor exponentials(const Tensor& self, int64_t dim) {
  static const auto op = find_op("wholebatch::exponentials", exponentials_kernel);
  return op.call(self, dim);
}

void merge_exponentials(const Tensor& total, const Tensor& part) {
  const Tensor largest = at::maximum(total[0], part[0]);
  const Tensor shift = shift_for(largest);
  total[1].mul_((total[0] - shift).exp_()).addcmul_(part[1], (part[0] - shift).exp_());
  total[0].copy_(largest);
}

Tensor apply_softmax(const Tensor& self, const Tensor& exponentials, Softmax kind) {
  static const auto op = find_op("wholebatch::apply_softmax", apply_softmax_kernel);
  return op.call(self, exponentials, static_cast<int64_t>(kind));
}

Tensor normalise(const Tensor& input, const Tensor& mean, const Tensor& rstd,
                 const OptionalTensor& weight, const OptionalTensor& bias) {
  static const auto op = find_op("wholebatch::normalise", normalise_kernel);
  return op.call(input, mean, rstd, weight, bias);
}

std::tuple<Tensor, Tensor> normalise_sums(const Tensor& grad, const Tensor& input,
                                          const Tensor& mean, const Tensor& rstd,
                                          const OptionalTensor& weight, at::IntArrayRef dims) {
  static const auto op = find_op("wholebatch::normalise_sums", norm_sums_kernel);
  return op.call(grad, input, mean, rstd, weight, dims);
}

Tensor normalise_input_grad(const Tensor& grad, const Tensor& input, const Tensor& mean,
                            const Tensor& rstd, const OptionalTensor& weight, const Tensor& along,
                            const Tensor& sum, int64_t count) {
  static const auto op = find_op("wholebatch::normalise_input_grad", norm_input_grad_kernel);
  return op.call(grad, input, mean, rstd, weight, along, sum, count);
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def("exponentials(Tensor self, int dim) -> Tensor");
  library.def("apply_softmax(Tensor self, Tensor exponentials, int kind) -> Tensor");
  library.def(
      "normalise(Tensor input, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias) -> Tensor");
  library.def(
      "normalise_sums(Tensor grad, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, "
      "int[] dims) -> (Tensor, Tensor)");
  library.def(
      "normalise_input_grad(Tensor grad, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, "
      "Tensor along, Tensor sum, int count) -> Tensor");
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.impl("exponentials", kAnyDevice, exponentials_kernel);
  library.impl("apply_softmax", kAnyDevice, apply_softmax_kernel);
  library.impl("normalise", kAnyDevice, normalise_kernel);
  library.impl("normalise_sums", kAnyDevice, norm_sums_kernel);
  library.impl("normalise_input_grad", kAnyDevice, norm_input_grad_kernel);
}

}  // namespace wholebatch::ops
