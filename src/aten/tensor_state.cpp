#include "aten/tensor_state.h"

#include <ATen/EmptyTensor.h>

namespace wholebatch {

at::Tensor WeakTensor::lock() const {
  auto impl = impl_.lock();
  return impl ? at::Tensor(std::move(impl)) : at::Tensor();
}

VersionWatch::VersionWatch(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    counter_ = tensor.unsafeGetTensorImpl()->version_counter();
    seen_ = counter_->current_version();
  }
}

void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

void clear_autograd(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
}

bool is_python_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

bool has_symbolic_sizes(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

at::Tensor meta_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_meta(sizes, strides, dtype);
}

}  // namespace wholebatch
