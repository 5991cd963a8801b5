#include "aten/storage.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

namespace wholebatch {

const c10::Storage& storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

std::vector<c10::StorageImpl*> storages_of(const at::Tensor& tensor) {
  std::vector<c10::StorageImpl*> storages;
  const auto add = [&](const auto&... parts) {
    (storages.push_back(storage_of(parts).unsafeGetStorageImpl()), ...);
  };
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (const auto* sparse = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
    add(sparse->indices(), sparse->values());
  } else if (const auto* rows = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
    add(rows->compressed_indices(), rows->plain_indices(), rows->values());
  } else {
    add(tensor);
  }
  std::erase(storages, nullptr);
  return storages;
}

const void* address_of(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().get();
}

int64_t bytes_with_data(c10::StorageImpl& storage) {
  return address_of(storage) == nullptr ? 0 : storage.sym_nbytes().maybe_as_int().value_or(0);
}

}  // namespace wholebatch
