#include "aten/tensor_type.h"

#include <c10/core/DeviceGuard.h>

namespace wholebatch {
namespace {

at::Tensor make_tensor(c10::Storage storage, const ir::Geometry& geometry, int64_t offset,
                       const Element& element) {
  const c10::DispatchKey key = c10::computeDispatchKey(element.dtype, at::kStrided, element.device);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(element.dtype));
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(at::IntArrayRef(geometry.sizes), at::IntArrayRef(geometry.strides),
                              offset);
  if (element.conj || element.neg) {
    impl->_set_conj(element.conj);
    impl->_set_neg(element.neg);
  }
  return tensor;
}

}  // namespace

Element element_of(const at::Tensor& tensor) {
  return {tensor.scalar_type(), tensor.device(), tensor.is_conj(), tensor.is_neg()};
}

ir::Geometry geometry_of(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset(),
          tensor.element_size()};
}

TensorType type_of(const at::Tensor& tensor) { return {geometry_of(tensor), element_of(tensor)}; }

TensorType bytes_type(ir::Span span, at::Device device) {
  return {{{span.size()}, {1}, span.begin, 1}, {at::kByte, device}};
}

int device_code(at::Device device) {
  constexpr int kIndices = 256;
  if (device.is_cpu() || device.is_meta()) {
    return device.is_cpu() ? 0 : 1;
  }
  return static_cast<int>(device.type()) * kIndices + device.index();
}

bool is_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor._is_zerotensor();
}

bool conforms(const at::Tensor& tensor, const ir::Geometry& geometry, const Element& element) {
  if (element_of(tensor) != element || tensor.sizes() != at::IntArrayRef(geometry.sizes)) {
    return false;
  }
  const at::IntArrayRef strides = tensor.strides();
  for (int dim = 0; dim < geometry.rank(); ++dim) {
    if (geometry.sizes[dim] > 1 && strides[dim] != geometry.strides[dim]) {
      return false;
    }
  }
  return true;
}

bool is_sole_owner(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 &&
         tensor.storage().resizable() && tensor.storage_offset() == 0 &&
         tensor.storage().nbytes() == tensor.nbytes();
}

at::Tensor tensor_over(c10::Storage storage, const ir::Geometry& geometry, const Element& element) {
  return make_tensor(std::move(storage), geometry, geometry.offset, element);
}

at::Tensor alias(const at::Tensor& base, const ir::Geometry& geometry, const Element& element) {
  const int64_t start = base.storage_offset() * base.element_size();
  TORCH_INTERNAL_ASSERT(start % geometry.itemsize == 0, "wholebatch: misaligned view");
  TORCH_INTERNAL_ASSERT(geometry.numel() == 0 || start + geometry.span().end <=
                                                     static_cast<int64_t>(base.storage().nbytes()),
                        "wholebatch: view out of bounds");
  return make_tensor(base.storage(), geometry, start / geometry.itemsize + geometry.offset,
                     element);
}

at::Tensor allocate(const ir::Geometry& geometry, const Element& element) {
  c10::OptionalDeviceGuard guard;
  if (!element.device.is_cpu()) {
    guard.reset_device(element.device);
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), geometry.span().size(),
                       c10::GetAllocator(element.device.type()), /*resizable=*/true);
  return make_tensor(std::move(storage), geometry, 0, element);
}

}  // namespace wholebatch
