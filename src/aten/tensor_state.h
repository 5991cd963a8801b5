#pragma once

// What a tensor holds beside its data, below PyTorch's public interface. None of this sends an
// operator.

#include <ATen/core/Tensor.h>

#include <optional>

namespace wholebatch {

/// Tells tensors apart. It is not used again while a WeakTensor refers to the tensor.
using TensorId = const c10::TensorImpl*;

inline TensorId id_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

class WeakTensor {
 public:
  WeakTensor() : WeakTensor(at::Tensor()) {}
  explicit WeakTensor(const at::Tensor& tensor) : impl_(tensor.getIntrusivePtr()) {}

  /// Undefined if the tensor is gone.
  at::Tensor lock() const;
  bool expired() const { return impl_.expired(); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
};

/// Follows the counter by which autograd notices writes to a tensor and its views.
class VersionWatch {
 public:
  /// Sees nothing, as for an inference tensor.
  VersionWatch() = default;
  explicit VersionWatch(const at::Tensor& tensor);

  bool has_changed() const { return counter_ && counter_->current_version() != seen_; }

 private:
  std::optional<c10::VariableVersion> counter_;
  uint32_t seen_ = 0;
};

/// Tells autograd of a write.
void bump_version(const at::Tensor& tensor);

/// Makes a tensor a leaf that does not require grad, whatever it was.
void clear_autograd(const at::Tensor& tensor);

/// Whether it stands for a Python number.
inline bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// Whether its operators go to a `__torch_dispatch__` of its own.
bool is_python_subclass(const at::Tensor& tensor);
bool has_symbolic_sizes(const at::Tensor& tensor);

/// A tensor on the meta device.
at::Tensor meta_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);

}  // namespace wholebatch
