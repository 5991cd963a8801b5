#pragma once

// cuDNN's stacks of recurrent layers, as operators whose shapes can be foreseen. Like those of
// ops.h, they are recorded. Sequences are [time, batch, features], and nothing is dropped out.

#include "kernels/ops.h"

namespace wholebatch::ops {

struct Rnn {
  /// cuDNN's number for the kind of cell.
  int64_t mode = 0;
  int64_t hidden_size = 0;
  int64_t proj_size = 0;
  int64_t layers = 1;
  int64_t directions = 1;
  /// By layer, then by direction. Autocast makes each a single column.
  std::vector<at::Tensor> weights;
  /// The same in one buffer, as cuDNN lays them out.
  at::Tensor flat;
  at::Tensor input;
  at::Tensor hx;
  /// Only an LSTM has one.
  OptionalTensor cx;
};

/// The sequence and the last states, or their gradients. Those that do not exist are undefined.
struct RnnValues {
  at::Tensor sequence;
  at::Tensor h;
  at::Tensor c;
};

/// What `flat` should be.
at::Tensor rnn_flatten(const Rnn& rnn);
/// Also returns what backward needs, if `train`: opaque bytes, in the shape [batch, an estimate].
std::pair<RnnValues, at::Tensor> rnn_forward(const Rnn& rnn, bool train);
/// The gradients of the input and the first states, and of the weights if they are wanted.
std::pair<RnnValues, std::vector<at::Tensor>> rnn_backward(const Rnn& rnn, const at::Tensor& output,
                                                           const at::Tensor& reserve,
                                                           const RnnValues& grads,
                                                           bool wants_weight_grads);

/// How many products with the state a cell of this mode makes.
int64_t gates_of(int64_t mode);

}  // namespace wholebatch::ops
