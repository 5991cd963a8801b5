#pragma once

// The engine's own operators, in the namespace `wholebatch::`. Lowerings are written in terms of
// them. Each function here goes through the dispatcher, so a call under the recorder is recorded.

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "kernels/draw_element.h"

namespace wholebatch::ops {

using OptionalTensor = std::optional<at::Tensor>;

inline bool present(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

/// Fills `self` so that each element depends only on `key` and its index in the full tensor.
void draw(const at::Tensor& self, int64_t key, Distribution distribution, double a, double b);

/// A copy of `self`, all of whose elements must lie from `low` to `high`.
at::Tensor in_range(const at::Tensor& self, double low, double high, std::string_view message);

/// Count, mean and sum of squared deviations over `dims`, stacked along a new first dimension.
at::Tensor moments(const at::Tensor& self, at::IntArrayRef dims);
/// The bytes of its temporary. `self` needs no data.
int64_t moments_workspace(const at::Tensor& self, at::IntArrayRef dims);
/// Makes `total` the moments of its own samples and those of `part` together. Not an operator.
void merge_moments(const at::Tensor& total, const at::Tensor& part);

enum class Softmax : uint8_t {
  Plain,
  Safe,  ///< A row of minus infinity gives zeros.
  Log,
};

/// The largest element along `dim` and the sum of `exp(element - largest)`, stacked along a new
/// first dimension. As one log-sum-exp they would lose the sum in a row that is masked with -1e30.
at::Tensor exponentials(const at::Tensor& self, int64_t dim);
/// As `merge_moments`.
void merge_exponentials(const at::Tensor& total, const at::Tensor& part);

// These four broadcast their other operands against the input, and return at least single
// precision.

at::Tensor apply_softmax(const at::Tensor& self, const at::Tensor& exponentials, Softmax kind);
/// (input - mean) * rstd * weight + bias
at::Tensor normalise(const at::Tensor& input, const at::Tensor& mean, const at::Tensor& rstd,
                     const OptionalTensor& weight, const OptionalTensor& bias);
/// The sums over `dims` of `grad * weight`, with and without the factor `(input - mean) * rstd`.
std::tuple<at::Tensor, at::Tensor> normalise_sums(const at::Tensor& grad, const at::Tensor& input,
                                                  const at::Tensor& mean, const at::Tensor& rstd,
                                                  const OptionalTensor& weight,
                                                  at::IntArrayRef dims);
/// The gradient of the input, given those sums over the `count` elements that share a mean.
at::Tensor normalise_input_grad(const at::Tensor& grad, const at::Tensor& input,
                                const at::Tensor& mean, const at::Tensor& rstd,
                                const OptionalTensor& weight, const at::Tensor& along,
                                const at::Tensor& sum, int64_t count);

// In the batch norm operators, dimension 1 of `input` holds the channels, and the one-dimensional
// arguments have an element for each.

/// Whether ATen has the halves of batch norm for this device, as it does for `SyncBatchNorm`.
bool has_aten_halves(at::Device device);

/// The mean and the inverse deviation.
std::tuple<at::Tensor, at::Tensor> batch_norm_statistics(const at::Tensor& moments, double eps,
                                                         at::ScalarType dtype);
void batch_norm_track(const at::Tensor& running_mean, const at::Tensor& running_var,
                      const at::Tensor& moments, double momentum);
at::Tensor batch_norm_apply(const at::Tensor& input, const at::Tensor& mean,
                            const at::Tensor& invstd, const OptionalTensor& weight,
                            const OptionalTensor& bias);
/// The gradients of the weight and the bias.
std::tuple<at::Tensor, at::Tensor> batch_norm_sums(const at::Tensor& grad, const at::Tensor& input,
                                                   const at::Tensor& mean,
                                                   const at::Tensor& invstd);
/// The gradient of the input, given those sums over all `count` elements of a channel.
at::Tensor batch_norm_input_grad(const at::Tensor& grad, const at::Tensor& input,
                                 const at::Tensor& mean, const at::Tensor& invstd,
                                 const OptionalTensor& weight, const at::Tensor& weight_sum,
                                 const at::Tensor& bias_sum, int64_t count);

}  // namespace wholebatch::ops
