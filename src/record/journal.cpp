#include "record/journal.h"

#include "aten/internals.h"

namespace wholebatch::record {

at::Tensor revive(const WeakTensor& tensor) {
  auto impl = tensor.lock();
  return impl ? at::Tensor(std::move(impl)) : at::Tensor();
}

at::Tensor grad_of(const at::Tensor& tensor) {
  auto* meta = tensor.defined() ? tensor.unsafeGetTensorImpl()->autograd_meta() : nullptr;
  return meta != nullptr ? meta->mutable_grad() : at::Tensor();
}

void Journal::remember_grad(const at::Tensor& tensor) {
  if (grads_.is_new(tensor)) {
    grads_.list.push_back({WeakTensor(tensor.getIntrusivePtr()), grad_of(tensor)});
  }
}

void Journal::remember_data(const at::Tensor& tensor) {
  if (data_.is_new(tensor)) {
    const KernelScope scope;
    // A sparse tensor is changed in its parts, so those are copied too.
    data_.list.push_back(
        {WeakTensor(tensor.getIntrusivePtr()),
         is_strided(tensor) ? tensor.tensor_data() : tensor.tensor_data().clone()});
  }
}

std::vector<at::Tensor> Journal::gradients() const {
  std::vector<at::Tensor> gradients;
  for (const Entry& entry : grads_.list) {
    if (at::Tensor gradient = grad_of(revive(entry.tensor)); gradient.defined()) {
      gradients.push_back(std::move(gradient));
    }
  }
  return gradients;
}

std::vector<at::Tensor> Journal::rebound() const {
  std::vector<at::Tensor> tensors;
  for (const Entry& entry : data_.list) {
    if (at::Tensor tensor = revive(entry.tensor); tensor.defined()) {
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

void Journal::undo() {
  const KernelScope scope;
  for (const Entry& entry : data_.list) {
    if (const at::Tensor tensor = revive(entry.tensor); tensor.defined()) {
      if (!entry.before.is_floating_point() && !entry.before.is_complex()) {
        tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);  // Or `set_data` would throw.
      }
      tensor.set_data(entry.before);
    }
  }
  for (const Entry& entry : grads_.list) {
    if (const at::Tensor tensor = revive(entry.tensor); tensor.defined()) {
      tensor.mutable_grad() = entry.before;
    }
  }
  *this = {};
}

}  // namespace wholebatch::record
