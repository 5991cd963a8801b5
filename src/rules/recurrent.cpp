// oneDNN's LSTM, and the fused cells of GPUs.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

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
}

}  // namespace wholebatch::rules
