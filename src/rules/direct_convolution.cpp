#include "rules/direct_convolution.h"

#include "aten/convolution.h"
#include "kernels/depthwise.h"
#include "kernels/direct.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

Tensor channels_last(const Tensor& images) { return images.permute({0, 2, 3, 1}); }

/// Images as a matrix with a row for each pixel. It is a view if their channels are last.
Tensor pixels(const Tensor& images) { return channels_last(images).reshape({-1, images.size(1)}); }

bool all_are(Builder& builder, const char* name, int64_t value) {
  return std::ranges::all_of(builder[name].toIntVector(),
                             [&](int64_t item) { return item == value; });
}

/// Whether the convolution visits each pixel of these images, which have their channels last.
bool visits_pixels(Builder& builder, const ir::Geometry& images) {
  const ir::Shape& sizes = images.sizes;
  return images.rank() == 4 && !builder.flag("transposed") && all_are(builder, "stride", 1) &&
         all_are(builder, "dilation", 1) && sizes[1] > 1 && sizes[2] * sizes[3] > 1 &&
         builder.operand_geometry(0).numel() > 0 &&
         images.strides == with_channels_last(images).strides;
}

/// Whether it also multiplies each by a matrix.
bool multiplies_pixels(Builder& builder, const ir::Geometry& images) {
  const ir::Shape& weight = builder.operand_geometry(builder.operand("weight")).sizes;
  return visits_pixels(builder, images) && weight[2] * weight[3] == 1 &&
         builder.integer("groups") == 1 && all_are(builder, "padding", 0);
}

/// Whether it has one filter for each channel.
bool is_depthwise(Builder& builder, const ir::Geometry& images) {
  const ir::Shape& weight = builder.operand_geometry(builder.operand("weight")).sizes;
  return visits_pixels(builder, images) && builder.integer("groups") == images.sizes[1] &&
         weight[0] == images.sizes[1];
}

void multiply_pixels(const Tensor& result, const Tensor& addend, const Tensor& images,
                     const Tensor& matrix) {
  ops::product(channels_last(result).view({-1, result.size(1)}), addend, pixels(images), matrix);
}

void bias_gradient(at::TensorList results, const Tensor& gradient) {
  if (results.size() > 1) {
    ops::add_rows(results[1].zero_(), gradient);
  }
}

}  // namespace

void direct_convolution(Builder& builder) {
  const ir::Geometry& result = builder.result_geometry(0);
  // A product would broadcast a bias that ATen refuses.
  if (multiplies_pixels(builder, result) &&
      (!builder.has("bias") || builder.tensor("bias").sizes().equals({result.sizes[1]}))) {
    builder.kernel().implementation.direct = [](const Stack& arguments, at::TensorList results) {
      multiply_pixels(results[0], arguments[2].toOptional<Tensor>().value_or(Tensor()),
                      arguments[0].toTensor(), arguments[1].toTensor().flatten(1).t());
    };
  }
}

void direct_convolution_backward(Builder& builder) {
  constexpr size_t kPadding = 5;
  const auto wanted = builder["output_mask"].toBoolList();
  const bool is_for_weight = !wanted[0] && wanted[1];
  Kernel& kernel = builder.kernel();
  if (wanted[0] && kernel.results.size() == 1 &&
      multiplies_pixels(builder, builder.result_geometry(0))) {
    kernel.implementation.direct = [](const Stack& arguments, at::TensorList results) {
      multiply_pixels(results[0], {}, arguments[0].toTensor(), arguments[2].toTensor().flatten(1));
    };
  } else if (is_for_weight && builder.result_geometry(0).is_contiguous() &&
             multiplies_pixels(builder, builder.operand_geometry(1))) {
    kernel.implementation.direct = [](const Stack& arguments, at::TensorList results) {
      const Tensor gradient = pixels(arguments[0].toTensor()).contiguous();
      ops::product(results[0].view({results[0].size(0), -1}), {}, gradient.t(),
                   pixels(arguments[1].toTensor()));
      bias_gradient(results, gradient);
    };
  } else if (is_for_weight && is_depthwise(builder, builder.operand_geometry(1))) {
    kernel.implementation.direct = [](const Stack& arguments, at::TensorList results) {
      const Tensor gradient = channels_last(arguments[0].toTensor()).contiguous();
      const std::vector<int64_t> padding = arguments[kPadding].toIntVector();
      ops::depthwise_filter_gradient(results[0], gradient,
                                     channels_last(arguments[1].toTensor()).contiguous(),
                                     padding.front(), padding.back());
      bias_gradient(results, gradient);
    };
  }
}

}  // namespace wholebatch::rules
