#pragma once

#include <ATen/core/Tensor.h>

namespace wholebatch::ops {

/// The filters' gradient of a convolution that has one filter for each channel, and no stride or
/// dilation. `gradient` and `images` are contiguous, as [batch, height, width, channels]. `result`
/// is [channels, 1, height, width], with any strides.
void depthwise_filter_gradient(const at::Tensor& result, const at::Tensor& gradient,
                               const at::Tensor& images, int64_t top_padding, int64_t left_padding);

}  // namespace wholebatch::ops
