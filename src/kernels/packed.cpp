// Packed sequences, in terms of padded ones.
//
// PyTorch's own functions take a slice for each time step, of ever fewer rows, so no axis passes
// through them. These stand in for them above autograd. They use a lookup to pack or pad, and the
// dense recurrent layers in between, which are cut by sequences. A call that they do not cover goes
// to PyTorch's function, which also says what is wrong with a faulty one.

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_pack_padded_sequence.h>
#include <ATen/ops/_pad_packed_sequence.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/index.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/rnn_relu.h>
#include <ATen/ops/rnn_tanh.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <ranges>
#include <span>

#include "aten/internals.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Counts = std::vector<int64_t>;

/// Padding that is more than this many times the data would cost more time than it is worth.
constexpr int64_t kMostPadding = 8;
/// A gate is exactly 0 or 1 this far from zero, and half precision still holds it.
constexpr double kSaturated = 1e4;

/// The elements of a vector on the host, if they are positive and do not ascend. Otherwise none.
Counts descending(const Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.dim() != 1 || tensor.scalar_type() != at::kLong) {
    return {};
  }
  const KernelScope scope;
  const Tensor dense = tensor.contiguous();
  const std::span counts(dense.const_data_ptr<int64_t>(), dense.numel());
  const bool is_valid =
      !counts.empty() && counts.back() > 0 && std::ranges::is_sorted(counts, std::greater<>());
  return is_valid ? Counts(counts.begin(), counts.end()) : Counts();
}

/// From the lengths of the sequences to the number of them at each time, or the other way.
Counts transposed(const Counts& counts) {
  Counts other(counts[0]);
  for (int64_t index = 0, left = std::ssize(counts); index < std::ssize(other); ++index) {
    while (counts[left - 1] <= index) {
      --left;
    }
    other[index] = left;
  }
  return other;
}

Tensor tensor_of(const Counts& counts) {
  const KernelScope scope;
  Tensor tensor = at::empty({std::ssize(counts)}, at::kLong);
  std::ranges::copy(counts, tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

/// The sequences of a packed tensor.
class Sequences {
 public:
  Sequences(Counts batch_sizes, at::Device device)
      : batch_sizes_(std::move(batch_sizes)), device_(device) {}

  /// Nothing unless these sizes describe the data.
  static std::optional<Sequences> of(const Tensor& data, const Tensor& batch_sizes) {
    Counts sizes = descending(batch_sizes);
    const bool fits = !sizes.empty() && data.dim() > 0 && sizes[0] <= data.size(0) &&
                      std::reduce(sizes.begin(), sizes.end()) == data.size(0);
    return fits ? std::optional(Sequences(std::move(sizes), data.device())) : std::nullopt;
  }

  int64_t count() const { return batch_sizes_[0]; }
  int64_t steps() const { return std::ssize(batch_sizes_); }
  Tensor lengths() const { return tensor_of(transposed(batch_sizes_)); }
  /// [steps, count]
  Tensor is_padding(int64_t steps) const { return times(steps) >= lengths().to(device_); }

  /// From [time, sequence, ...], or with `batch_first` from [sequence, time, ...].
  Tensor pack(const Tensor& padded, bool batch_first) const {
    Counts times;
    Counts rows;
    for (int64_t time = 0; time < steps(); ++time) {
      times.insert(times.end(), batch_sizes_[time], time);
      std::ranges::copy(std::views::iota(int64_t{0}, batch_sizes_[time]), std::back_inserter(rows));
    }
    const Tensor first = tensor_of(batch_first ? rows : times).to(device_);
    const Tensor second = tensor_of(batch_first ? times : rows).to(device_);
    return at::index(padded, {first, second}).contiguous();
  }

  /// To [time, sequence, ...].
  Tensor pad(const Tensor& data, int64_t total_steps, const at::Scalar& value) const {
    Counts starts(total_steps);
    std::exclusive_scan(batch_sizes_.begin(), batch_sizes_.end(), starts.begin(), int64_t{0});
    // The sequences come first, so that they become the lookup's axis.
    const Tensor rows = at::arange(count(), index_options()).unsqueeze(1);
    const Tensor index = (rows + tensor_of(starts).to(device_)).clamp_max(data.size(0) - 1);
    Counts mask_sizes(data.dim() + 1, 1);
    mask_sizes[0] = total_steps;
    mask_sizes[1] = count();
    return at::index(data, {index})
        .transpose(0, 1)
        .masked_fill(is_padding(total_steps).view(mask_sizes), value)
        .contiguous();
  }

  // These two take [time, sequence, features].

  /// Each sequence backwards, with its padding still behind it.
  Tensor reversed(const Tensor& padded) const {
    const Tensor mirrored = lengths().to(device_) - 1 - times(steps());
    const Tensor index = at::where(mirrored >= 0, mirrored, times(steps()));
    return padded.gather(0, index.unsqueeze(2).expand_as(padded));
  }

  Tensor last_steps(const Tensor& padded) const {
    const Tensor index = (lengths().to(device_) - 1).view({1, count(), 1});
    return padded.gather(0, index.expand({1, count(), padded.size(2)})).squeeze(0);
  }

 private:
  at::TensorOptions index_options() const { return at::TensorOptions(device_).dtype(at::kLong); }
  Tensor times(int64_t steps) const { return at::arange(steps, index_options()).unsqueeze(1); }

  Counts batch_sizes_;
  at::Device device_;
};

std::tuple<Tensor, Tensor> pack_padded(const Tensor& input, const Tensor& lengths,
                                       bool batch_first) {
  const Counts counts = descending(lengths);
  if (counts.empty() || input.dim() < 2 || input.numel() == 0 ||
      std::ssize(counts) != input.size(batch_first ? 0 : 1) ||
      counts[0] > input.size(batch_first ? 1 : 0)) {
    return at::_pack_padded_sequence(input, lengths, batch_first);
  }
  const Counts batch_sizes = transposed(counts);
  return {Sequences(batch_sizes, input.device()).pack(input, batch_first), tensor_of(batch_sizes)};
}

std::tuple<Tensor, Tensor> pad_packed(const Tensor& data, const Tensor& batch_sizes,
                                      bool batch_first, const at::Scalar& value,
                                      int64_t total_length) {
  const auto sequences = Sequences::of(data, batch_sizes);
  const at::ScalarType dtype = data.scalar_type();
  const bool can_fill = !c10::isFloat8Type(dtype) && !c10::isBarebonesUnsignedType(dtype);
  if (!sequences || !can_fill || (total_length > 0 && total_length < sequences->steps())) {
    return at::_pad_packed_sequence(data, batch_sizes, batch_first, value, total_length);
  }
  const Tensor padded = sequences->pad(data, std::max(total_length, sequences->steps()), value);
  return {batch_first ? padded.transpose(0, 1) : padded, sequences->lengths()};
}

/// Calls one of PyTorch's recurrent functions, which each have a dense and a packed form.
/// `before` and `after` are the arguments around the states.
template <class... Before, class... After>
Tensors call_rnn(std::string_view mode, std::tuple<Before...> before, at::TensorList states,
                 After... after) {
  const auto call = [&](const auto&... inputs) -> Tensors {
    if (mode == "lstm") {
      const auto [output, h, c] = at::lstm(inputs..., states, after...);
      return {output, h, c};
    }
    const auto [output, h] = mode == "gru"        ? at::gru(inputs..., states.at(0), after...)
                             : mode == "rnn_tanh" ? at::rnn_tanh(inputs..., states.at(0), after...)
                                                  : at::rnn_relu(inputs..., states.at(0), after...);
    return {output, h};
  };
  return std::apply(call, before);
}

/// One layer in one direction, from the start of each sequence. Returns its outputs, and its states
/// at each sequence's end.
Tensors run_layer(std::string_view mode, const Sequences& sequences, Tensor input,
                  const Tensors& states, Tensors weights, bool has_biases, bool train) {
  if (mode == "lstm") {
    // One more feature, which is 1 in the padding. There it shuts the input gate and opens the
    // forget gate, so that the cell state stays as it is.
    const Tensor column = at::zeros({weights[0].size(0), 1}, weights[0].options());
    const Tensors gates = column.chunk(4);
    gates[0].fill_(-kSaturated);
    gates[1].fill_(kSaturated);
    weights[0] = at::cat({weights[0], column}, 1);
    const Tensor is_padding = sequences.is_padding(sequences.steps()).unsqueeze(2);
    input = at::cat({input, is_padding.to(input.scalar_type())}, 2);
  } else if (input.is_cuda()) {
    weights[0] = weights[0].clone();  // cuDNN compares the addresses of weights in one storage.
  }
  Tensors results =
      call_rnn(mode, std::tuple(input), states, at::TensorList(weights), has_biases, int64_t{1},
               /*dropout=*/0.0, train, /*bidirectional=*/false, /*batch_first=*/false);
  results[1] = sequences.last_steps(results[0]);
  if (results.size() > 2) {
    results[2] = results[2].squeeze(0);
  }
  return results;
}

/// Whether the dense layers would differ from the packed ones. A ReLU can overflow in the padding.
/// A dense LSTM on a CPU is oneDNN's, which autocast treats otherwise, and which has no forward
/// mode.
bool differs_if_padded(std::string_view mode, const Tensor& data, at::TensorList states,
                       at::TensorList weights) {
  const auto has_tangent = [](const Tensor& tensor) { return tensor._fw_grad(0).defined(); };
  return mode == "rnn_relu" ||
         (mode == "lstm" && data.is_cpu() &&
          (at::autocast::is_autocast_enabled(at::kCPU) || has_tangent(data) ||
           std::ranges::any_of(states, has_tangent) || std::ranges::any_of(weights, has_tangent)));
}

Tensors packed_rnn(std::string_view mode, const Tensor& data, const Tensor& batch_sizes,
                   at::TensorList states, at::TensorList weights, bool has_biases, int64_t layers,
                   double dropout, bool train, bool bidirectional) {
  const auto sequences = Sequences::of(data, batch_sizes);
  const int64_t directions = bidirectional ? 2 : 1;
  const auto is_state = [&](const Tensor& state) {
    return state.dim() == 3 && state.size(0) == layers * directions &&
           state.size(1) == sequences->count();
  };
  if (!sequences || data.dim() != 2 || layers < 1 || states.size() != (mode == "lstm" ? 2 : 1) ||
      !std::ranges::all_of(states, is_state) || weights.empty() ||
      std::ssize(weights) % (layers * directions) != 0 ||
      differs_if_padded(mode, data, states, weights) ||
      sequences->count() * sequences->steps() > kMostPadding * data.size(0)) {
    return call_rnn(mode, std::tuple(data, batch_sizes), states, weights, has_biases, layers,
                    dropout, train, bidirectional);
  }
  const int64_t each = std::ssize(weights) / (layers * directions);
  Tensor padded = sequences->pad(data, sequences->steps(), 0);
  std::vector<Tensors> last_states(states.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    const Tensor input = layer > 0 && dropout > 0 ? at::dropout(padded, dropout, train) : padded;
    Tensors outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const auto turned = [&](const Tensor& tensor) {
        return direction > 0 ? sequences->reversed(tensor) : tensor;
      };
      const int64_t index = layer * directions + direction;
      Tensors first_states;
      for (const Tensor& state : states) {
        first_states.push_back(state.narrow(0, index, 1));
      }
      const Tensors results = run_layer(mode, *sequences, turned(input), first_states,
                                        weights.slice(index * each, each).vec(), has_biases, train);
      outputs.push_back(turned(results[0]));
      for (size_t state = 0; state < states.size(); ++state) {
        last_states[state].push_back(results[state + 1]);
      }
    }
    padded = bidirectional ? at::cat(outputs, 2) : outputs[0];
  }
  Tensors results{sequences->pack(padded, /*batch_first=*/false)};
  for (const Tensors& state : last_states) {
    results.push_back(at::stack(state));
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def("pack_padded(Tensor input, Tensor lengths, bool batch_first) -> (Tensor, Tensor)",
              pack_padded);
  library.def(
      "pad_packed(Tensor data, Tensor batch_sizes, bool batch_first, Scalar padding_value, "
      "int total_length) -> (Tensor, Tensor)",
      pad_packed);
  library.def(
      "packed_rnn(str mode, Tensor data, Tensor batch_sizes, Tensor[] hx, Tensor[] params, "
      "bool has_biases, int num_layers, float dropout, bool train, bool bidirectional) -> Tensor[]",
      packed_rnn);
}

}  // namespace wholebatch::ops
