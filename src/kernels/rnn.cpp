#include "kernels/rnn.h"

#include <ATen/ops/_cudnn_rnn.h>
#include <ATen/ops/_cudnn_rnn_backward.h>
#include <ATen/ops/_cudnn_rnn_flatten_weight.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "aten/internals.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

/// A network's numbers, as an operator's argument.
struct Sizes {
  explicit Sizes(at::IntArrayRef list)
      : mode(list.at(0)),
        hidden(list.at(1)),
        projected(list.at(2)),
        layers(list.at(3)),
        directions(list.at(4)),
        input(list.at(5)) {}

  static std::array<int64_t, 6> of(const Rnn& rnn) {
    return {rnn.mode,   rnn.hidden_size, rnn.proj_size,
            rnn.layers, rnn.directions,  rnn.input.size(2)};
  }

  int64_t per_unit(at::TensorList weights) const {
    return std::ssize(weights) / (layers * directions);
  }

  int64_t mode;
  int64_t hidden;
  int64_t projected;
  int64_t layers;
  int64_t directions;
  int64_t input;
};

Tensor fresh(const OptionalTensor& like) {
  return present(like) ? like.value().new_empty(like.value().sizes()) : Tensor();
}

OptionalTensor contiguous(const OptionalTensor& tensor) {
  return present(tensor) ? std::optional(tensor.value().contiguous()) : std::nullopt;
}

/// cuDNN points the tensors that it is given at the new buffer, so it gets aliases.
Tensor flatten_kernel(at::TensorList weights, at::IntArrayRef list, int64_t numel) {
  if (weights[0].is_meta()) {
    return weights[0].new_empty({numel});
  }
  const Sizes sizes(list);
  Tensors aliases;
  std::ranges::transform(weights, std::back_inserter(aliases),
                         [](const Tensor& weight) { return weight.contiguous().alias(); });
  return at::_cudnn_rnn_flatten_weight(aliases, sizes.per_unit(weights), sizes.input, sizes.mode,
                                       sizes.hidden, sizes.projected, sizes.layers,
                                       /*batch_first=*/false, sizes.directions == 2);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> rnn_forward_kernel(const Tensor& input,
                                                              at::TensorList weights,
                                                              const Tensor& flat, const Tensor& hx,
                                                              const OptionalTensor& cx,
                                                              at::IntArrayRef list, bool train) {
  const Sizes sizes(list);
  if (input.is_meta()) {
    // The gates, and two states, of each layer and direction at each step.
    const int64_t row = (gates_of(sizes.mode) + 2) * sizes.layers * sizes.directions *
                        input.size(0) * sizes.hidden * input.element_size();
    return {input.new_empty({input.size(0), input.size(1), sizes.directions * hx.size(2)}),
            fresh(hx), fresh(cx),
            train ? at::empty({input.size(1), row}, input.options().dtype(at::kByte)) : Tensor()};
  }
  auto [output, hy, cy, reserve, buffer] =
      at::_cudnn_rnn(input, weights, sizes.per_unit(weights), flat, hx.contiguous(), contiguous(cx),
                     sizes.mode, sizes.hidden, sizes.projected, sizes.layers, /*batch_first=*/false,
                     /*dropout=*/0, train, sizes.directions == 2, {}, std::nullopt);
  return {output, hy, cy, reserve};
}

std::tuple<Tensor, Tensor, Tensor, Tensors> rnn_backward_kernel(
    const Tensor& input, at::TensorList weights, const Tensor& flat, const Tensor& hx,
    const OptionalTensor& cx, const Tensor& output, const Tensor& reserve,
    const OptionalTensor& output_grad, const OptionalTensor& h_grad, const OptionalTensor& c_grad,
    at::IntArrayRef list, bool wants_weight_grads) {
  if (input.is_meta()) {
    Tensors weight_grads;
    std::ranges::transform(wants_weight_grads ? weights : at::TensorList(),
                           std::back_inserter(weight_grads), fresh);
    return {fresh(input), fresh(hx), fresh(cx), weight_grads};
  }
  const Sizes sizes(list);
  return at::_cudnn_rnn_backward(input, weights, sizes.per_unit(weights), flat, hx.contiguous(),
                                 contiguous(cx), output.contiguous(), output_grad, h_grad, c_grad,
                                 sizes.mode, sizes.hidden, sizes.projected, sizes.layers,
                                 /*batch_first=*/false, /*dropout=*/0, /*train=*/true,
                                 sizes.directions == 2, {}, std::nullopt, reserve,
                                 {true, true, present(cx), wants_weight_grads});
}

/// Only cuDNN knows it, and tells by doing.
int64_t flat_numel(const Rnn& rnn) {
  const KernelScope scope;
  Tensors blanks;
  for (const Tensor& weight : rnn.weights) {
    blanks.push_back(at::empty(weight.sizes(), weight.options()));
  }
  return flatten_kernel(blanks, Sizes::of(rnn), 0).numel();
}

}  // namespace

int64_t gates_of(int64_t mode) { return std::array{1, 1, 4, 3}.at(mode); }

Tensor rnn_flatten(const Rnn& rnn) {
  static const auto op = find_op("wholebatch::rnn_flatten", flatten_kernel);
  return op.call(rnn.weights, Sizes::of(rnn), flat_numel(rnn));
}

std::pair<RnnValues, Tensor> rnn_forward(const Rnn& rnn, bool train) {
  static const auto op = find_op("wholebatch::rnn_forward", rnn_forward_kernel);
  const auto [output, h, c, reserve] =
      op.call(rnn.input, rnn.weights, rnn.flat, rnn.hx, rnn.cx, Sizes::of(rnn), train);
  return {{output, h, present(rnn.cx) ? c : Tensor()}, reserve};
}

std::pair<RnnValues, Tensors> rnn_backward(const Rnn& rnn, const Tensor& output,
                                           const Tensor& reserve, const RnnValues& grads,
                                           bool wants_weight_grads) {
  static const auto op = find_op("wholebatch::rnn_backward", rnn_backward_kernel);
  const auto [input, h, c, weights] =
      op.call(rnn.input, rnn.weights, rnn.flat, rnn.hx, rnn.cx, output, reserve, grads.sequence,
              grads.h, grads.c, Sizes::of(rnn), wants_weight_grads);
  return {{input, h, c}, weights};
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def("rnn_flatten(Tensor[] weights, int[] sizes, int numel) -> Tensor");
  library.def(
      "rnn_forward(Tensor input, Tensor[] weights, Tensor flat, Tensor hx, Tensor? cx, "
      "int[] sizes, bool train) -> (Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "rnn_backward(Tensor input, Tensor[] weights, Tensor flat, Tensor hx, Tensor? cx, "
      "Tensor output, Tensor reserve, Tensor? output_grad, Tensor? h_grad, Tensor? c_grad, "
      "int[] sizes, bool wants_weight_grads) -> (Tensor, Tensor, Tensor, Tensor[])");
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.impl("rnn_flatten", kAnyDevice, flatten_kernel);
  library.impl("rnn_forward", kAnyDevice, rnn_forward_kernel);
  library.impl("rnn_backward", kAnyDevice, rnn_backward_kernel);
}

}  // namespace wholebatch::ops
