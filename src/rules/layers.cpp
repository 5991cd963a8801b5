// Pooling, padding, resampling and rearranging of images.

#include <ATen/OpMathType.h>
#include <ATen/ops/adaptive_max_pool2d_backward.h>
#include <ATen/ops/adaptive_max_pool3d_backward.h>
#include <ATen/ops/grid_sampler_2d.h>
#include <ATen/ops/grid_sampler_2d_backward.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool3d_with_indices.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "rules/reach.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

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

// Global pooling has one window, so it cannot slide. It expands into reductions.

/// The last `count` dimensions, if the call pools each plane into one element. Otherwise none.
std::vector<int64_t> pooled_dims(const Call& call, int count) {
  const at::Tensor self = call.tensor("self");
  std::vector<int64_t> dims;
  for (int index = 0; index < count; ++index) {
    const int64_t dim = self.dim() - count + index;
    const bool is_global = call.has("output_size")
                               ? item_of(call, "output_size", index, 0) == 1
                               : item_of(call, "kernel_size", index, 0) == self.size(dim) &&
                                     item_of(call, "padding", index, 0) == 0 &&
                                     item_of(call, "dilation", index, 1) == 1;
    if (!is_global || self.numel() == 0 || !self.is_floating_point()) {
      return {};
    }
    dims.push_back(dim);
  }
  return dims;
}

int64_t plane_size(const Call& call, const std::vector<int64_t>& dims) {
  return c10::multiply_integers(call.tensor("self").sizes().slice(dims[0]));
}

Returns global_average(const Call& call, const std::vector<int64_t>& dims) {
  const at::Tensor self = call.tensor("self");
  const int64_t divisor =
      call.has("divisor_override") ? call.integer("divisor_override") : plane_size(call, dims);
  if (call.has("grad_output")) {
    return Stack{at::zeros_like(self).add(call.tensor("grad_output").div(divisor))};
  }
  return Stack{self.sum(dims, /*keepdim=*/true, at::toOpMathType(self.scalar_type())).div(divisor)};
}

/// Pools runs of the last dimension, and reduces those. ATen takes the last NaN, or else the first
/// of the largest.
Returns global_max(const Call& call, const std::vector<int64_t>& dims) {
  const at::Tensor self = call.tensor("self");
  const bool is_volume = dims.size() == 3;
  if (is_volume && self.dim() == 4 && !self.is_contiguous()) {
    return std::nullopt;  // The pooling kernels disagree on the layouts of a single volume.
  }
  if (call.has("grad_output")) {
    const auto backward =
        is_volume ? at::adaptive_max_pool3d_backward : at::adaptive_max_pool2d_backward;
    return Stack{backward(call.tensor("grad_output"), self, call.tensor("indices"))};
  }
  const int64_t size = plane_size(call, dims);
  std::vector<int64_t> run(dims.size(), 1);
  const auto root = [](int64_t number) { return static_cast<int64_t>(std::sqrt(number)); };
  constexpr int64_t kLeastRuns = 8;  // A piece of the last dimension holds whole runs.
  run.back() = std::min(root(size), std::max(self.size(-1) / kLeastRuns, root(self.size(-1))));
  if (run.back() == size) {
    return std::nullopt;
  }
  const auto pool = is_volume ? at::max_pool3d_with_indices : at::max_pool2d_with_indices;
  const auto [values, indices] = pool(self, run, run, 0, 1, /*ceil_mode=*/true);
  const at::Tensor largest = values.amax(dims, /*keepdim=*/true);
  const at::Tensor first = indices.masked_fill(values.ne(largest), size).amin(dims, true);
  const at::Tensor last_nan = indices.masked_fill(values.eq(values), -1).amax(dims, true);
  return Stack{largest, at::where(last_nan.lt(0), first, last_nan)};
}

Expansion if_global(int count, Returns (*expand)(const Call&, const std::vector<int64_t>&)) {
  return [=](const Call& call) {
    const std::vector<int64_t> dims = pooled_dims(call, count);
    return dims.empty() ? std::nullopt : expand(call, dims);
  };
}

Stack like_input_size(const Call& call) {
  return {call.tensor("grad_output").new_empty(call["input_size"].toIntVector())};
}

// cuDNN's sampler is bilinear, pads with zeros, and aligns corners.
Returns lower_cudnn_sampler(const Call& call, Tracer& /*tracer*/) {
  return Stack{at::grid_sampler_2d(call.tensor("self"), call.tensor("grid"), 0, 0, true)};
}

Returns lower_cudnn_sampler_backward(const Call& call, Tracer& /*tracer*/) {
  const auto [input_grad, grid_grad] =
      at::grid_sampler_2d_backward(call.tensor("grad_output"), call.tensor("self"),
                                   call.tensor("grid"), 0, 0, true, {true, true});
  return Stack{input_grad, grid_grad};
}

}  // namespace

void add_layers(Table& table) {
  const auto with_backward = [&](Table::Names names, int count) {
    for (const std::string name : names) {
      table[name].describe = table[name + "_backward"].describe = spatial(count);
    }
  };
  with_backward({"reflection_pad1d", "replication_pad1d", "upsample_nearest1d", "upsample_linear1d",
                 "_upsample_nearest_exact1d"},
                1);
  with_backward(
      {"max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d",
       "reflection_pad2d", "replication_pad2d", "upsample_nearest2d", "upsample_bilinear2d",
       "upsample_bicubic2d", "_upsample_nearest_exact2d", "_upsample_bilinear2d_aa",
       "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"},
      2);
  with_backward({"max_pool3d_with_indices", "avg_pool3d", "_adaptive_avg_pool3d",
                 "adaptive_max_pool3d", "reflection_pad3d", "replication_pad3d",
                 "upsample_nearest3d", "upsample_trilinear3d", "_upsample_nearest_exact3d"},
                3);
  table.expand({"avg_pool2d", "avg_pool2d_backward"}, if_global(2, global_average));
  table.expand({"avg_pool3d", "avg_pool3d_backward"}, if_global(3, global_average));
  table.expand(
      {"adaptive_max_pool2d", "max_pool2d_with_indices", "max_pool2d_with_indices_backward"},
      if_global(2, global_max));
  table.expand(
      {"adaptive_max_pool3d", "max_pool3d_with_indices", "max_pool3d_with_indices_backward"},
      if_global(3, global_max));
  table["_upsample_bicubic2d_aa_backward"].meta = like_input_size;
  table["_upsample_lanczos2d_aa_backward"].meta = like_input_size;
  table.rule({"max_unpool2d", "fractional_max_pool2d_backward"}, spatial(2));
  table.rule({"max_unpool3d", "fractional_max_pool3d_backward"}, spatial(3));
  table["fractional_max_pool3d_backward"].meta = like_self;
  table.rule({"fractional_max_pool2d"}, "self:nc__ random_samples:nc_ -> nc__ nc__");
  table.rule({"fractional_max_pool3d"}, "self:nc___ random_samples:nc_ -> nc___ nc___");

  table.rule({"pixel_shuffle", "pixel_unshuffle"}, "self:.___ -> .___");
  table.rule({"channel_shuffle"}, "self:n_. -> n_.");
  table.rule({"im2col"}, "self:n___ -> n__");
  table.rule({"col2im"}, "self:n__ -> n___");

  table.rule({"grid_sampler_2d", "grid_sampler_3d"}, "input:nc* grid:n._ -> nc.");
  table.rule({"grid_sampler_2d_backward", "grid_sampler_3d_backward"},
             "grad_output:n* input:n* grid:n* -> n* n*");
  table.lower({"cudnn_grid_sampler"}, lower_cudnn_sampler);
  table.lower({"cudnn_grid_sampler_backward"}, lower_cudnn_sampler_backward);
  table.lower({"affine_grid_generator"}, decompose);
}

}  // namespace wholebatch::rules
