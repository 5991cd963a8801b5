#pragma once

#include <unordered_set>
#include <vector>

#include "record/storages.h"

namespace wholebatch::record {

/// Changes that rebind a tensor's `.grad` or its data. They write no memory, so `Storages` cannot
/// undo them. Only the first state of each tensor is kept, and the tensor itself only weakly.
class Journal {
 public:
  void remember_grad(const at::Tensor& tensor);
  void remember_data(const at::Tensor& tensor);

  /// The present gradients of the tensors whose `.grad` was remembered.
  std::vector<at::Tensor> gradients() const;
  /// The tensors whose data was remembered.
  std::vector<at::Tensor> rebound() const;

  void undo();

 private:
  struct Entry {
    WeakTensor tensor;
    at::Tensor before;
  };

  struct Entries {
    std::vector<Entry> list;
    std::unordered_set<TensorId> seen;

    bool is_new(const at::Tensor& tensor) { return seen.insert(id_of(tensor)).second; }
  };

  Entries grads_;
  Entries data_;
};

/// A tensor's `.grad`, without the warning for one that is no leaf.
at::Tensor grad_of(const at::Tensor& tensor);

}  // namespace wholebatch::record
