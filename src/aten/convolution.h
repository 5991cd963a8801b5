#pragma once

#include <ATen/core/Tensor.h>

#include "ir/geometry.h"

namespace wholebatch {

/// What decides among PyTorch's backends for a convolution. The tensors need no data.
struct Convolution {
  at::Tensor input;
  at::Tensor weight;
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  bool transposed = false;
  std::vector<int64_t> output_padding;
  int64_t groups = 1;
};

/// The format in which that backend returns the output and the gradients. A convolution along one
/// dimension counts as an image of height 1.
at::MemoryFormat memory_format_of(Convolution convolution);

/// Of a geometry of four dimensions.
ir::Geometry with_channels_last(ir::Geometry geometry);

}  // namespace wholebatch
