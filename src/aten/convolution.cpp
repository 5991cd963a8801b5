#include "aten/convolution.h"

#include <ATen/native/ConvUtils.h>

#include "aten/internals.h"
#include "aten/storage.h"
#include "aten/tensor_type.h"

namespace wholebatch {
namespace {

at::Tensor as_image(const at::Tensor& like, ir::Geometry geometry) {
  geometry.strides.insert(geometry.strides.begin() + 2, geometry.sizes[2] * geometry.strides[2]);
  geometry.sizes.insert(geometry.sizes.begin() + 2, 1);
  return tensor_over(storage_without_data(geometry.span().end, like.device()), geometry,
                     element_of(like));
}

}  // namespace

at::MemoryFormat memory_format_of(Convolution convolution) {
  auto& [input, weight, stride, padding, dilation, transposed, output_padding, groups] =
      convolution;
  if (weight.dim() == 3) {
    input = as_image(input, input.is_contiguous()
                                ? geometry_of(input)
                                : ir::contiguous(input.sizes().vec(), input.element_size()));
    weight = as_image(weight, geometry_of(weight));
    stride.insert(stride.begin(), 1);
    padding.insert(padding.begin(), 0);
    dilation.insert(dilation.begin(), 1);
    output_padding.insert(output_padding.begin(), 0);
  }
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      input, weight, std::nullopt, c10::fromIntArrayRefSlow(stride),
      c10::fromIntArrayRefSlow(padding), c10::fromIntArrayRefSlow(dilation), transposed,
      c10::fromIntArrayRefSlow(output_padding), groups, std::nullopt);
  return at::native::_determine_backend_memory_format(input, weight, backend);
}

ir::Geometry with_channels_last(ir::Geometry geometry) {
  const ir::Shape& sizes = geometry.sizes;
  geometry.strides = {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]};
  return geometry;
}

}  // namespace wholebatch
