// Pooling, padding, resampling and rearranging of images.

#include <ATen/ops/grid_sampler_2d.h>
#include <ATen/ops/grid_sampler_2d_backward.h>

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
