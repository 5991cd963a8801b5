// cuDNN's recurrent networks run a micro-batch at a time.
//
// cuDNN draws its dropout masks from a state of its own, by the shape of the call. So a network
// with dropout runs layer by layer, with counter-based masks in between. Its forward returns only
// those masks for its backward, which records the layers again.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/stack.h>

#include "kernels/rnn.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;
using ops::RnnValues;
using Tensors = std::vector<Tensor>;

double dropout_rate(const Call& call) {
  return call.flag("train") && call.integer("num_layers") > 1 ? call.number("dropout") : 0;
}

/// Applies the mask that follows a layer, to its output or to the gradient of that.
Tensor drop(const Call& call, const Tensor& tensor, const Tensor& mask) {
  const double rate = dropout_rate(call);
  return at::native_dropout_backward(tensor, mask, rate == 1 ? 0 : 1 / (1 - rate));
}

Tensor tensor_or_none(const Call& call, const char* name) {
  return call.optional_tensor(name).value_or(Tensor());
}

/// Between the layout of the call and [time, batch, features], in either direction.
Tensor swap_if_batch_first(const Call& call, const Tensor& tensor) {
  return tensor.defined() && call.flag("batch_first") ? tensor.transpose(0, 1) : tensor;
}

ops::Rnn network_of(const Call& call) {
  return {.mode = call.integer("mode"),
          .hidden_size = call.integer("hidden_size"),
          .proj_size = call.integer("proj_size"),
          .layers = call.integer("num_layers"),
          .directions = call.flag("bidirectional") ? 2 : 1,
          .weights = call["weight"].toTensorVector(),
          .flat = tensor_or_none(call, "weight_buf"),
          .input = swap_if_batch_first(call, call.tensor("input")),
          .hx = call.tensor("hx"),
          .cx = call.optional_tensor("cx")};
}

/// Otherwise cuDNN is left to say what is wrong.
bool is_well_formed(const ops::Rnn& rnn) {
  const auto is_like_input = [&](const Tensor& tensor) {
    return element_of(tensor) == element_of(rnn.input);
  };
  const auto is_state = [&](const Tensor& state, int64_t width) {
    return is_like_input(state) && state.is_contiguous() &&
           state.sizes().equals({rnn.layers * rnn.directions, rnn.input.size(1), width});
  };
  return rnn.input.dim() == 3 && rnn.input.numel() > 0 &&
         std::ranges::all_of(rnn.weights, is_like_input) &&
         rnn.weights.at(0).numel() ==
             ops::gates_of(rnn.mode) * rnn.hidden_size * rnn.input.size(2) &&
         is_state(rnn.hx, rnn.proj_size > 0 ? rnn.proj_size : rnn.hidden_size) &&
         (!rnn.cx || is_state(*rnn.cx, rnn.hidden_size));
}

Tensor states_of(const Tensor& states, const ops::Rnn& network, int64_t layer) {
  return states.defined() ? states.narrow(0, layer * network.directions, network.directions)
                          : states;
}

struct Layer {
  ops::Rnn rnn;
  RnnValues result;
  Tensor reserve;
};

/// Draws the masks that `masks` does not hold yet.
std::vector<Layer> run_layers(const Call& call, Tensors& masks) {
  const ops::Rnn network = network_of(call);
  const int64_t count = std::ssize(network.weights) / network.layers;
  std::vector<Layer> layers;
  for (int64_t index = 0; index < network.layers; ++index) {
    ops::Rnn rnn = network;
    if (index > 0) {
      const Tensor& below = layers.back().result.sequence;
      if (std::ssize(masks) < index) {
        masks.push_back(at::empty_like(below, at::kBool).bernoulli_(1 - dropout_rate(call)));
      }
      rnn.input = drop(call, below, masks[index - 1]);
    }
    rnn.layers = 1;
    rnn.weights = at::TensorList(network.weights).slice(index * count, count).vec();
    rnn.flat = ops::rnn_flatten(rnn);
    rnn.hx = states_of(network.hx, network, index);
    rnn.cx = states_of(network.cx.value_or(Tensor()), network, index);
    auto [result, reserve] = ops::rnn_forward(rnn, /*train=*/true);
    layers.push_back({std::move(rnn), std::move(result), std::move(reserve)});
  }
  return layers;
}

/// The layers' states, with the sequence that is given.
RnnValues joined(const std::vector<RnnValues>& layers, const Tensor& sequence) {
  const auto join = [&](Tensor RnnValues::* member) {
    Tensors states;
    std::ranges::transform(layers, std::back_inserter(states), member);
    return states[0].defined() ? at::cat(states) : Tensor();
  };
  return {sequence, join(&RnnValues::h), join(&RnnValues::c)};
}

// The reserve that cuDNN itself returns has one dimension. That of a lowered call has more.

Returns lower_forward(const Call& call, Tracer& tracer) {
  ops::Rnn network = network_of(call);
  const bool is_packed = !call["batch_sizes"].toIntVector().empty();
  if (is_packed || !is_well_formed(network) ||
      (dropout_rate(call) > 0 && !draws_by_counter(call, tracer))) {
    return std::nullopt;
  }
  const auto or_empty = [&](const Tensor& tensor, at::IntArrayRef sizes) {
    return tensor.defined() ? tensor : at::empty(sizes, network.input.options());
  };
  RnnValues result;
  Tensor reserve;
  if (dropout_rate(call) > 0) {
    Tensors masks;
    std::vector<RnnValues> results;
    std::ranges::transform(run_layers(call, masks), std::back_inserter(results), &Layer::result);
    result = joined(results, results.back().sequence);
    reserve = at::stack(masks);
  } else {
    network.flat = network.flat.defined() ? network.flat : ops::rnn_flatten(network);
    std::tie(result, reserve) = ops::rnn_forward(network, call.flag("train"));
  }
  return Stack{swap_if_batch_first(call, result.sequence), result.h, or_empty(result.c, {0}),
               or_empty(reserve, {0, 0}), or_empty(network.flat, {0})};
}

std::pair<RnnValues, Tensors> layers_backward(const Call& call, const RnnValues& grads,
                                              bool wants_weight_grads) {
  Tensors masks = call.tensor("reserve").unbind();
  const std::vector<Layer> layers = run_layers(call, masks);
  std::vector<RnnValues> results(layers.size());
  Tensors weight_grads;
  Tensor grad = grads.sequence;
  for (int64_t index = std::ssize(layers) - 1; index >= 0; --index) {
    const auto& [rnn, result, reserve] = layers[index];
    Tensors more;
    std::tie(results[index], more) = ops::rnn_backward(
        rnn, result.sequence, reserve,
        {grad, states_of(grads.h, rnn, index), states_of(grads.c, rnn, index)}, wants_weight_grads);
    weight_grads.insert(weight_grads.begin(), more.begin(), more.end());
    grad = index > 0 ? drop(call, results[index].sequence, masks[index - 1]) : results[0].sequence;
  }
  return {joined(results, grad), weight_grads};
}

Returns lower_backward(const Call& call, Tracer& /*tracer*/) {
  if (call.tensor("reserve").dim() == 1) {
    return std::nullopt;
  }
  TORCH_CHECK(call.flag("train"), "cudnn RNN backward can only be called in training mode");
  const RnnValues grads{swap_if_batch_first(call, tensor_or_none(call, "grad_output")),
                        tensor_or_none(call, "grad_hy"),
                        call.has("cx") ? tensor_or_none(call, "grad_cy") : Tensor()};
  const ops::Rnn network = network_of(call);
  if (!grads.sequence.defined() && !grads.h.defined() && !grads.c.defined()) {
    return Stack{Tensor(), Tensor(), Tensor(), Tensors(network.weights.size())};
  }
  const bool wants_weight_grads = call["output_mask"].toBoolList()[3];
  const auto [result, weight_grads] =
      dropout_rate(call) > 0
          ? layers_backward(call, grads, wants_weight_grads)
          : ops::rnn_backward(network, swap_if_batch_first(call, call.tensor("output")),
                              call.tensor("reserve"), grads, wants_weight_grads);
  return Stack{swap_if_batch_first(call, result.sequence), result.h, result.c, weight_grads};
}

/// cuDNN's workspace holds the gates of some layers at each step.
void size_network(Builder& builder, int passes) {
  Kernel& kernel = builder.kernel();
  const ir::Geometry& input = builder.operand_geometry(0);
  const std::vector<int64_t> sizes = builder["sizes"].toIntVector();
  const int64_t steps = input.sizes[0] * input.sizes[1];
  kernel.flops = 2.0 * passes * static_cast<double>(steps * builder.tensor("flat").numel());
  kernel.operands[0].workspace =
      steps * ops::gates_of(sizes.at(0)) * sizes.at(1) * sizes.at(4) * input.itemsize;
  builder.copies_to_contiguous();
}

void forward(Builder& builder) {
  builder.pattern("input:_b_ hx:_b_ cx:_b_ -> _b_ _b_ _b_ b_");
  for (const int32_t reserve : builder.returned(3)) {
    builder.kernel().results[reserve].opaque = true;
  }
  size_network(builder, 1);
}

void backward(Builder& builder) {
  builder.pattern(
      "input:_b_ hx:_b_ cx:_b_ output:_b_ reserve:b_ output_grad:_b_ h_grad:_b_ c_grad:_b_ "
      "-> _b_ _b_ _b_ +*");
  Kernel& kernel = builder.kernel();
  kernel.slicing.can_widen = false;  // The reserve is laid out for the forward's dtype.
  kernel.implementation.spoiled_operand = builder.operand("reserve");
  size_network(builder, 2);
  if (!builder.has("output_grad")) {
    kernel.operands[0].workspace += builder.operand_geometry(builder.operand("output")).bytes();
  }
}

}  // namespace

void add_cudnn_rnn(Table& table) {
  // Their meta kernels do not know the size of the reserve.
  table["_cudnn_rnn"] = {.lower = lower_forward, .runs_at_once = true};
  table["_cudnn_rnn_backward"] = {.lower = lower_backward, .runs_at_once = true};
  table["miopen_rnn"].runs_at_once = true;
  table.rule({"rnn_forward"}, forward);
  table.rule({"rnn_backward"}, backward);
}

}  // namespace wholebatch::rules
