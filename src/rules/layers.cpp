// Attention, recurrent layers, pooling, padding and resampling.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

/// `products` is the number of matrix products over [queries, keys] that the kernel makes.
Describe attention(const char* pattern, int products) {
  return [=](Builder& builder) {
    builder.pattern(pattern);
    const plan::Geometry& query = builder.operand_geometry(builder.operand("query"));
    const int64_t keys = builder.operand_geometry(builder.operand("key")).sizes.at(2);
    builder.kernel().flops =
        2.0 * products * static_cast<double>(query.numel()) * static_cast<double>(keys);
    builder.copies_to_contiguous();
  };
}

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

void size_lstm(Builder& builder, const plan::Geometry& output, int passes) {
  Kernel& kernel = builder.kernel();
  const plan::Geometry& input = builder.operand_geometry(0);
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
  if (const int32_t state = builder.returned(3); state >= 0) {
    builder.kernel().results[state].opaque = true;
  }
  size_lstm(builder, builder.result_geometry(0), 1);
}

void lstm_backward(Builder& builder) {
  builder.pattern(
      "input:_b_ hx_:b_ cx_tmp:b_ output:_b_ hy_:b_ cy_:b_ grad_output:_b_ grad_hy:b_ grad_cy:b_ "
      "workspace:b_ -> _b_ +* +* +* +* b_ b_");
  size_lstm(builder, builder.operand_geometry(builder.operand("output")), 2);
}

/// An operator on the last `count` dimensions of each of its tensors.
Describe spatial(int count) {
  return [count](Builder& builder) {
    std::vector<int64_t> dims;
    const int rank = builder.result_geometry(0).rank();
    for (int dim = std::max(0, rank - count); dim < rank; ++dim) {
      dims.push_back(dim);
    }
    builder.share_all_but(dims, {"self", "grad_output", "indices"});
    if (builder.index("input_size") >= 0) {
      builder.holds_shape("input_size");
    }
    builder.copies_to_contiguous();
  };
}

}  // namespace

void add_layers(Table& table) {
  table.rule({"_scaled_dot_product_flash_attention_for_cpu"},
             attention("query:b* key:b* value:b* ~attn_mask:b___ -> b* b*", 2));
  table.rule({"_scaled_dot_product_flash_attention_for_cpu_backward"},
             attention("grad_out:b* query:b* key:b* value:b* out:b* logsumexp:b* ~attn_mask:b___ "
                       "-> b* b* b*",
                       5));
  table["mkldnn_rnn_layer"] = {.describe = lstm, .fix_returns = fix_lstm};
  table.rule({"mkldnn_rnn_layer_backward"}, lstm_backward);

  const auto with_backward = [&](Table::Names names, int count) {
    for (const std::string name : names) {
      table[name].describe = table[name + "_backward"].describe = spatial(count);
    }
  };
  with_backward({"reflection_pad1d", "replication_pad1d", "upsample_nearest1d", "upsample_linear1d",
                 "_upsample_nearest_exact1d"},
                1);
  with_backward({"max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d",
                 "adaptive_max_pool2d", "reflection_pad2d", "replication_pad2d",
                 "upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d",
                 "_upsample_nearest_exact2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"},
                2);
  with_backward({"max_pool3d_with_indices", "avg_pool3d", "_adaptive_avg_pool3d",
                 "adaptive_max_pool3d", "reflection_pad3d", "replication_pad3d",
                 "upsample_nearest3d", "upsample_trilinear3d", "_upsample_nearest_exact3d"},
                3);
}

}  // namespace wholebatch::rules
