// Recurrent layers: oneDNN's LSTM, the fused cells of GPUs, and cuDNN's stacks of layers.

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_thnn_fused_gru_cell.h>
#include <ATen/ops/_thnn_fused_gru_cell_backward.h>
#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/_thnn_fused_lstm_cell_backward_impl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros_like.h>

#include <span>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// oneDNN's LSTM passes its state to its backward as a string of bytes. Here that has the shape
// [batch, bytes for each row], so that it has a size and follows the batch. Both are estimates in
// units of one layer's output, which is [time, batch, hidden].
constexpr int64_t kLstmStateOutputs = 16;
constexpr int64_t kLstmWorkspaceOutputs = 8;

void fix_lstm(const Call& /*call*/, at::Device /*device*/, Stack& returns) {
  const at::Tensor output = returns[0].toTensor();
  const int64_t row =
      kLstmStateOutputs * (output.size(0) + 1) * output.size(2) * output.element_size();
  returns[3] = at::GradMode::is_enabled()
                   ? at::empty({output.size(1), row}, output.options().dtype(at::kByte))
                   : at::Tensor();
}

void size_lstm(Builder& builder, const ir::Geometry& output, int passes) {
  Kernel& kernel = builder.kernel();
  const ir::Geometry& input = builder.operand_geometry(0);
  const int64_t weights = builder.operand_geometry(1).numel() + builder.operand_geometry(2).numel();
  kernel.flops = 2.0 * passes * static_cast<double>(input.sizes[0] * input.sizes[1]) *
                 static_cast<double>(weights);
  kernel.operands[0].workspace = kLstmWorkspaceOutputs * output.bytes() + input.bytes();
  kernel.operands[1].workspace = passes * weights * input.itemsize;
  builder.copies_to_contiguous();
}

void lstm(Builder& builder) {
  if (builder["batch_sizes"].toIntVector().empty()) {
    builder.pattern("input:_b_ hx_:b_ cx_:b_ -> _b_ b_ b_ b_");
  }
  for (const int32_t state : builder.returned(3)) {
    builder.kernel().results[state].opaque = true;
  }
  size_lstm(builder, builder.result_geometry(0), 1);
}

void lstm_backward(Builder& builder) {
  builder.pattern(
      "input:_b_ hx_:b_ cx_tmp:b_ output:_b_ hy_:b_ cy_:b_ grad_output:_b_ grad_hy:b_ grad_cy:b_ "
      "workspace:b_ -> _b_ +* +* +* +* b_ b_");
  builder.kernel().slicing.can_widen = false;  // The workspace is laid out for the forward's dtype.
  size_lstm(builder, builder.operand_geometry(builder.operand("output")), 2);
}

/// The kernel cannot be tried on a miniature, since it trusts the state that its forward left.
Stack lstm_backward_shapes(const Call& call) {
  const Tensor input = call.tensor("input");
  const auto like = [&](const char* name) {
    return input.new_empty(call.tensor(name).sizes(), input.options().dtype(at::kFloat));
  };
  const auto bias = [&] {
    return input.new_empty({call.tensor("weight1").size(0)}, input.options().dtype(at::kFloat));
  };
  return {like("input"), like("weight1"), like("weight2"), bias(),
          bias(),        like("hx_"),     like("cx_tmp")};
}

/// A cell's meta kernel. Result i is [batch, widths[i] * hidden], or a bias of -widths[i] * hidden.
MetaKernel cell_shapes(const char* like, std::vector<int64_t> widths) {
  return [like, widths = std::move(widths)](const Call& call) {
    const Tensor state = call.tensor(like);
    Stack returns;
    for (const int64_t width : widths) {
      const int64_t size = std::abs(width) * state.size(1);
      returns.emplace_back(width > 0
                               ? state.new_empty({state.size(0), size})
                               : (call.flag("has_bias") ? state.new_empty({size}) : Tensor()));
    }
    return returns;
  };
}

// cuDNN keeps what its backward needs, dropout masks included, in a buffer of unknown size and
// layout. So its layers are unrolled into cells. The lowered forward returns only the masks as that
// buffer, and the lowered backward records the cells again.

enum class Mode : uint8_t { Relu, Tanh, Lstm, Gru };

struct State {
  Tensor h;
  Tensor c;  ///< Only an LSTM has one.
};

/// One layer in one direction, over a sequence of [time, batch, features].
class Unrolled {
 public:
  /// `weights` are those for the input and the state, then any biases, then any projection.
  Unrolled(Mode mode, at::TensorList weights, bool reversed, Tensor input, State state)
      : mode_(mode), weights_(weights.vec()), reversed_(reversed), input_(std::move(input)) {
    const Tensor gates = input_.matmul(weights_[0].t());
    steps_.resize(input_.size(0));
    for (int64_t i = 0; i < std::ssize(steps_); ++i) {
      state = (steps_[time(i)] = step(gates[time(i)], state)).after;
    }
  }

  Tensor output() const {
    return over_time([](const Step& step) { return step.after.h; });
  }
  const State& last() const { return steps_[time(std::ssize(steps_) - 1)].after; }

  /// Takes `grad` from the last state to the first. Returns the gradient of the input, and writes
  /// those of the weights.
  Tensor backward(const Tensor& output_grad, State& grad, std::span<Tensor> weight_grads) {
    for (int64_t i = std::ssize(steps_) - 1; i >= 0; --i) {
      Step& step = steps_[time(i)];
      step.h_grad = grad.h + output_grad[time(i)];
      grad = step_backward(step, grad.c);
    }
    const auto rows = [&](auto member) { return over_time(member).flatten(0, 1); };
    const Tensor input_gates = over_time(&Step::input_gates_grad);
    const Tensor input_rows = input_gates.flatten(0, 1);
    const Tensor hidden_rows = mode_ == Mode::Gru ? rows(&Step::hidden_gates_grad) : input_rows;
    weight_grads[0] = input_rows.t().mm(input_.flatten(0, 1));
    weight_grads[1] = hidden_rows.t().mm(rows([](const Step& step) { return step.before.h; }));
    if (bias(0)) {
      weight_grads[2] = input_rows.sum(0);
      weight_grads[3] = hidden_rows.sum(0);
    }
    if (projects()) {
      weight_grads.back() = rows(&Step::h_grad).t().mm(rows(&Step::unprojected));
    }
    return input_gates.matmul(weights_[0]);
  }

 private:
  struct Step {
    State before;
    State after;
    Tensor unprojected;
    Tensor workspace;
    Tensor h_grad;
    Tensor input_gates_grad;
    Tensor hidden_gates_grad;
  };

  int64_t time(int64_t i) const { return reversed_ ? std::ssize(steps_) - 1 - i : i; }
  bool projects() const { return weights_.size() % 2 == 1; }
  std::optional<Tensor> bias(size_t i) const {
    return weights_.size() >= 4 ? std::optional(weights_[2 + i]) : std::nullopt;
  }

  template <class Member>
  Tensor over_time(Member member) const {
    Tensors tensors;
    std::ranges::transform(steps_, std::back_inserter(tensors), member);
    return at::stack(tensors);
  }

  Step step(const Tensor& gates, const State& before) const {
    Step step{.before = before};
    const Tensor hidden = before.h.mm(weights_[1].t());
    if (mode_ == Mode::Lstm) {
      std::tie(step.unprojected, step.after.c, step.workspace) =
          at::_thnn_fused_lstm_cell(gates, hidden, before.c, bias(0), bias(1));
    } else if (mode_ == Mode::Gru) {
      std::tie(step.unprojected, step.workspace) =
          at::_thnn_fused_gru_cell(gates, hidden, before.h, bias(0), bias(1));
    } else {
      const Tensor sum = bias(0) ? gates + hidden + weights_[2] + weights_[3] : gates + hidden;
      step.unprojected = mode_ == Mode::Relu ? sum.relu() : sum.tanh();
    }
    step.after.h = projects() ? step.unprojected.mm(weights_.back().t()) : step.unprojected;
    return step;
  }

  /// Returns the gradient of the state before the step.
  State step_backward(Step& step, const Tensor& c_grad) const {
    const Tensor h_grad = projects() ? step.h_grad.mm(weights_.back()) : step.h_grad;
    State grad;
    if (mode_ == Mode::Gru) {
      std::tie(step.input_gates_grad, step.hidden_gates_grad, grad.h, std::ignore, std::ignore) =
          at::_thnn_fused_gru_cell_backward(h_grad, step.workspace, /*has_bias=*/false);
      return {grad.h + step.hidden_gates_grad.mm(weights_[1]), Tensor()};
    }
    if (mode_ == Mode::Lstm) {
      std::tie(step.input_gates_grad, grad.c, std::ignore) =
          at::_thnn_fused_lstm_cell_backward_impl(h_grad, c_grad, step.before.c, step.after.c,
                                                  step.workspace, /*has_bias=*/false);
    } else {
      step.input_gates_grad = mode_ == Mode::Relu ? at::threshold_backward(h_grad, step.after.h, 0)
                                                  : at::tanh_backward(h_grad, step.after.h);
    }
    grad.h = step.input_gates_grad.mm(weights_[1]);
    return grad;
  }

  Mode mode_;
  Tensors weights_;
  bool reversed_;
  Tensor input_;
  std::vector<Step> steps_;
};

double dropout_rate(const Call& call) {
  return call.flag("train") && call.integer("num_layers") > 1 ? call.number("dropout") : 0;
}

/// Applies the mask that follows a layer, to its output or to the gradient of that.
Tensor drop(const Call& call, const Tensor& tensor, const Tensor& mask) {
  return tensor * mask * (dropout_rate(call) == 1 ? 0 : 1 / (1 - dropout_rate(call)));
}

/// Between the layout of the call and [time, batch, features], in either direction.
Tensor swap_if_batch_first(const Call& call, const Tensor& tensor) {
  return call.flag("batch_first") ? tensor.transpose(0, 1) : tensor;
}

struct Network {
  std::vector<Unrolled> units;  ///< By layer, then by direction.
  Tensor output;
};

/// Draws the masks that `masks` does not hold yet.
Network unroll(const Call& call, Tensors& masks) {
  const Tensors weights = call["weight"].toTensorVector();
  const int64_t count = call.integer("weight_stride0");
  const int64_t directions = call.flag("bidirectional") ? 2 : 1;
  Network network{{}, swap_if_batch_first(call, call.tensor("input"))};
  for (int64_t layer = 0; layer < call.integer("num_layers"); ++layer) {
    Tensor input = network.output;
    if (layer > 0 && dropout_rate(call) > 0) {
      if (std::ssize(masks) < layer) {
        masks.push_back(at::empty_like(input, at::kBool).bernoulli_(1 - dropout_rate(call)));
      }
      input = drop(call, input, masks[layer - 1]);
    }
    Tensors outputs;
    for (int64_t unit = layer * directions; unit < (layer + 1) * directions; ++unit) {
      const State first{call.tensor("hx")[unit],
                        call.has("cx") ? call.tensor("cx")[unit] : Tensor()};
      network.units.emplace_back(static_cast<Mode>(call.integer("mode")),
                                 at::TensorList(weights).slice(unit * count, count),
                                 unit % directions == 1, input, first);
      outputs.push_back(network.units.back().output());
    }
    network.output = directions == 1 ? outputs[0] : at::cat(outputs, 2);
  }
  return network;
}

/// The stacked members of the states, or `absent` if they have none.
Tensor stack_states(const std::vector<State>& states, Tensor State::* member,
                    const Tensor& absent = {}) {
  Tensors tensors;
  std::ranges::transform(states, std::back_inserter(tensors), member);
  return tensors[0].defined() ? at::stack(tensors) : absent;
}

Returns lower_cudnn_rnn(const Call& call, Tracer& tracer) {
  const Tensor input = call.tensor("input");
  const bool is_packed = !call["batch_sizes"].toIntVector().empty();
  if (is_packed || input.numel() == 0 ||
      (dropout_rate(call) > 0 && !draws_by_counter(call, tracer))) {
    return std::nullopt;
  }
  Tensors masks;
  const Network network = unroll(call, masks);
  std::vector<State> last;
  std::ranges::transform(network.units, std::back_inserter(last), &Unrolled::last);
  const auto nothing = [&](at::ScalarType dtype) {
    return at::empty({0}, input.options().dtype(dtype));
  };
  return Stack{swap_if_batch_first(call, network.output), stack_states(last, &State::h),
               stack_states(last, &State::c, nothing(input.scalar_type())),
               masks.empty() ? nothing(at::kBool) : at::stack(masks), nothing(input.scalar_type())};
}

Returns lower_cudnn_rnn_backward(const Call& call, Tracer& /*tracer*/) {
  const Tensor reserve = call.tensor("reserve");
  if (reserve.scalar_type() != at::kBool) {
    return std::nullopt;  // cuDNN itself ran the forward.
  }
  Tensors masks = reserve.numel() > 0 ? reserve.unbind() : Tensors();
  Network network = unroll(call, masks);
  const auto given = [&](const char* grad, const char* like) {
    return call.has(grad) ? call.tensor(grad) : at::zeros_like(call.tensor(like));
  };
  const Tensor h_grads = given("grad_hy", "hx");
  const Tensor c_grads = call.has("cx") ? given("grad_cy", "cx") : Tensor();
  const int64_t count = call.integer("weight_stride0");
  const int64_t directions = call.flag("bidirectional") ? 2 : 1;
  std::vector<State> state_grads(network.units.size());
  Tensors weight_grads(network.units.size() * count);
  Tensor grad = swap_if_batch_first(call, given("grad_output", "output"));
  for (int64_t layer = call.integer("num_layers") - 1; layer >= 0; --layer) {
    Tensor input_grad;
    for (int64_t unit = layer * directions; const Tensor& part : grad.chunk(directions, 2)) {
      state_grads[unit] = {h_grads[unit], c_grads.defined() ? c_grads[unit] : Tensor()};
      const Tensor term = network.units[unit].backward(
          part, state_grads[unit], std::span(weight_grads).subspan(unit * count, count));
      input_grad = input_grad.defined() ? input_grad + term : term;
      ++unit;
    }
    grad = layer > 0 && !masks.empty() ? drop(call, input_grad, masks[layer - 1]) : input_grad;
  }
  return Stack{swap_if_batch_first(call, grad), stack_states(state_grads, &State::h),
               stack_states(state_grads, &State::c), weight_grads};
}

}  // namespace

void add_recurrent(Table& table) {
  table["mkldnn_rnn_layer"] = {.describe = lstm, .fix_returns = fix_lstm};
  table["mkldnn_rnn_layer_backward"] = {.describe = lstm_backward, .meta = lstm_backward_shapes};

  const auto cell = [&](const char* name, const char* pattern, MetaKernel shapes) {
    table.rule({name}, pattern);
    table[name].meta = std::move(shapes);
  };
  cell("_thnn_fused_lstm_cell", "input_gates:b_ hidden_gates:b_ cx:b_ -> b_ b_ b_",
       cell_shapes("cx", {1, 1, 4}));
  cell("_thnn_fused_lstm_cell_backward_impl",
       "grad_hy:b_ grad_cy:b_ cx:b_ cy:b_ workspace:b_ -> b_ b_ +_", cell_shapes("cx", {4, 1, -4}));
  cell("_thnn_fused_gru_cell", "input_gates:b_ hidden_gates:b_ hx:b_ -> b_ b_",
       cell_shapes("hx", {1, 5}));
  cell("_thnn_fused_gru_cell_backward", "grad_hy:b_ workspace:b_ -> b_ b_ b_ +_ +_",
       cell_shapes("grad_hy", {3, 3, 1, -3, -3}));

  // Their meta kernels do not know the size of the buffer.
  table["_cudnn_rnn"] = {.lower = lower_cudnn_rnn, .runs_at_once = true};
  table["_cudnn_rnn_backward"] = {.lower = lower_cudnn_rnn_backward, .runs_at_once = true};
  table["miopen_rnn"].runs_at_once = true;
}

}  // namespace wholebatch::rules
