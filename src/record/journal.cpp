#include "record/journal.h"

#include <ATen/SparseCsrTensorUtils.h>

#include "aten/history.h"
#include "aten/internals.h"

namespace wholebatch::record {

at::Tensor grad_of(const at::Tensor& tensor) {
  const at::Tensor* gradient = tensor.defined() ? wholebatch::grad_of(tensor) : nullptr;
  return gradient != nullptr ? *gradient : at::Tensor();
}

void Journal::remember_grad(const at::Tensor& tensor) {
  if (grads_.is_new(tensor)) {
    grads_.list.push_back({WeakTensor(tensor), grad_of(tensor)});
  }
}

void Journal::remember_data(const at::Tensor& tensor) {
  if (data_.is_new(tensor)) {
    const KernelScope scope;
    // A sparse tensor is changed in its parts, so those are copied too.
    data_.list.push_back({WeakTensor(tensor), is_strided(tensor) ? tensor.tensor_data()
                                                                 : tensor.tensor_data().clone()});
  }
}

std::vector<at::Tensor> Journal::gradients() const {
  std::vector<at::Tensor> gradients;
  for (const Entry& entry : grads_.list) {
    if (at::Tensor gradient = grad_of(entry.tensor.lock()); gradient.defined()) {
      gradients.push_back(std::move(gradient));
    }
  }
  return gradients;
}

std::vector<at::Tensor> Journal::rebound() const {
  std::vector<at::Tensor> tensors;
  for (const Entry& entry : data_.list) {
    if (at::Tensor tensor = entry.tensor.lock(); tensor.defined()) {
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

void Journal::undo() {
  const KernelScope scope;
  for (const Entry& entry : data_.list) {
    if (const at::Tensor tensor = entry.tensor.lock(); tensor.defined()) {
      if (!entry.before.is_floating_point() && !entry.before.is_complex()) {
        clear_autograd(tensor);  // Or `set_data` would throw.
      }
      if (at::sparse_csr::is_sparse_compressed(tensor) &&
          tensor.layout() == entry.before.layout()) {
        tensor.resize_as_sparse_(entry.before).copy_(entry.before);  // `set_data` skips its parts.
      } else {
        tensor.set_data(entry.before);
      }
    }
  }
  for (const Entry& entry : grads_.list) {
    if (const at::Tensor tensor = entry.tensor.lock(); tensor.defined()) {
      tensor.mutable_grad() = entry.before;
    }
  }
  *this = {};
}

}  // namespace wholebatch::record
