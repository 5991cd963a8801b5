// Where meta kernels and real ones order a result's dimensions differently in memory. A placeholder
// must have the real strides, since they decide whether `reshape` makes a view or a copy.
// Operators that work element by element are not listed: see Note [Miniatures].

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/index_meta_dispatch.h>

#include "aten/convolution.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

void set_format(c10::IValue& result, at::MemoryFormat format) {
  if (result.isTensor() && result.toTensor().defined()) {
    result = at::empty(result.toTensor().sizes(), result.toTensor().options(), format);
  }
}

/// `order` has the dimensions from the outermost to the innermost.
void set_order(c10::IValue& result, at::IntArrayRef order) {
  result = at::empty_permuted(result.toTensor().sizes(), order, result.toTensor().options());
}

void contiguous(const Call& /*call*/, at::Device /*device*/, Stack& returns) {
  for (c10::IValue& result : returns) {
    set_format(result, at::MemoryFormat::Contiguous);
  }
}

FixReturns on_cpu(FixReturns fix) {
  return [fix = std::move(fix)](const Call& call, at::Device device, Stack& returns) {
    if (device.is_cpu()) {
      fix(call, device, returns);
    }
  };
}

/// Channels-last if the operand is.
FixReturns format_of(const char* operand) {
  return [operand](const Call& call, at::Device /*device*/, Stack& returns) {
    set_format(returns[0], call.tensor(operand).suggest_memory_format());
  };
}

/// The gradient of a single volume is channels-last if the incoming one is.
void max_pool3d_backward(const Call& call, at::Device /*device*/, Stack& returns) {
  if (const Tensor grad = call.tensor("grad_output"); grad.dim() == 4) {
    const bool is_last = !grad.is_contiguous() && grad.permute({1, 2, 3, 0}).is_contiguous();
    set_order(returns[0],
              is_last ? std::vector<int64_t>{1, 2, 3, 0} : std::vector<int64_t>{0, 1, 2, 3});
  }
}

/// LAPACK's matrices are column-major.
FixReturns column_major(size_t index) {
  return [index](const Call& /*call*/, at::Device /*device*/, Stack& returns) {
    if (const Tensor matrices = returns[index].toTensor(); matrices.dim() >= 2) {
      returns[index] = at::empty(matrices.mT().sizes(), matrices.options()).mT();
    }
  };
}

/// The order in which MKL leaves a transform along `dims`, from its operand's order. The other
/// dimensions come first. With `halves`, the last of `dims` stays the last.
std::vector<int64_t> fft_order(std::vector<int64_t> order, const std::vector<int64_t>& dims,
                               bool halves) {
  std::ranges::stable_sort(order, {}, [&](int64_t dim) {
    return std::ranges::count(dims, dim) + (halves && dim == dims.back() ? 1 : 0);
  });
  return order;
}

void fft_strides(const Call& call, at::Device device, Stack& returns) {
  const Tensor self = call.tensor("self");
  if (!at::hasMKL()) {
    contiguous(call, device, returns);
    return;
  }
  if (call["dim"].toListRef().empty()) {
    return;
  }
  std::vector<int64_t> order = call.dims("", self.dim());
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return self.stride(dim); });
  std::vector<int64_t> dims = call.dims("dim", self.dim());
  if (call.has("last_dim_size")) {  // The complex dimensions are transformed first.
    order = fft_order(std::move(order), {dims.begin(), dims.end() - 1}, /*halves=*/false);
    dims = {dims.back()};
  }
  set_order(returns[0], fft_order(std::move(order), dims, /*halves=*/!self.is_complex()));
}

void convolution_strides(const Call& call, at::Device device, Stack& returns) {
  const Tensor input = call.tensor("input");
  const Tensor weight = call.tensor("weight");
  at::MemoryFormat format = input.suggest_memory_format();
  if (!device.is_meta()) {
    const auto list = [&](const char* name) { return call[name].toIntVector(); };
    format =
        memory_format_of({input, weight, list("stride"), list("padding"), list("dilation"),
                          call.flag("transposed"), list("output_padding"), call.integer("groups")});
  } else if (format == at::MemoryFormat::Contiguous) {
    format = weight.suggest_memory_format();
  }
  for (size_t i = 0; i < returns.size(); ++i) {
    if (call.has("output_mask") && !call["output_mask"].toBoolList()[i]) {
      returns[i] = Tensor();  // The meta kernel makes some gradients that were not asked for.
    } else if (i < 2 && input.dim() == 3 && format == at::MemoryFormat::ChannelsLast) {
      set_order(returns[i], {0, 2, 1});
    } else if (i < 2) {
      set_format(returns[i], format);
    }
  }
}

/// The meta kernel in C++ has the real one's logic, and the one in Python that replaces it has not.
Stack index_shapes(const Call& call) {
  return {at::meta::index(call.tensor("self"), call["indices"].toOptionalTensorList())};
}

}  // namespace

void add_strides(Table& table) {
  const auto fix = [&](Table::Names names, const FixReturns& returns) {
    for (const char* name : names) {
      table[name].fix_returns = returns;
    }
  };
  fix({"_log_softmax_backward_data", "glu_backward", "native_layer_norm_backward", "masked_fill",
       "nll_loss2d_forward", "_trilinear"},
      contiguous);
  fix({"nonzero_static"}, on_cpu(contiguous));
  fix({"reflection_pad2d", "reflection_pad2d_backward", "reflection_pad3d",
       "reflection_pad3d_backward", "replication_pad2d", "replication_pad2d_backward",
       "replication_pad3d", "replication_pad3d_backward", "max_unpool2d", "pixel_shuffle",
       "pixel_unshuffle", "channel_shuffle"},
      on_cpu(format_of("self")));
  fix({"_batch_norm_with_update", "_batch_norm_no_update", "_native_batch_norm_legit_no_training",
       "native_group_norm_backward"},
      on_cpu(format_of("input")));
  fix({"max_pool3d_with_indices_backward"}, on_cpu(max_pool3d_backward));
  fix({"linalg_eig"}, on_cpu(column_major(1)));
  fix({"_linalg_svd"}, on_cpu(column_major(2)));
  fix({"_fft_c2c", "_fft_r2c", "_fft_c2r"}, on_cpu(fft_strides));
  fix({"convolution", "convolution_backward"}, convolution_strides);
  table["index.Tensor"].meta = table["_unsafe_index.Tensor"].meta = index_shapes;
}

}  // namespace wholebatch::rules
