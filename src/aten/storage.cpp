#include "aten/storage.h"

#include <ATen/Context.h>
#include <ATen/MapAllocator.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

namespace wholebatch {
namespace {

// PyTorch 2.11 can lock a storage and has no way to unlock it. An explicit instantiation may name
// a private member, which is how the flag is reached there.
bool c10::StorageImpl::* lock_flag();

template <bool c10::StorageImpl::* kFlag>
struct LockFlag {
  friend bool c10::StorageImpl::* lock_flag() { return kFlag; }
};

template struct LockFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

template <class Storage>
void clear_access_error(Storage& storage) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    storage.clear_data_ptr_access_error_msg_();
  } else {
    storage.*lock_flag() = false;
    storage.get_extra_meta().custom_data_ptr_error_msg_.reset();
  }
}

}  // namespace

const c10::Storage& storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

std::vector<StorageId> storages_of(const at::Tensor& tensor) {
  std::vector<StorageId> storages;
  const auto add = [&](const auto&... parts) {
    (storages.push_back(id_of(storage_of(parts))), ...);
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

const void* address_of(StorageId storage) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the const accessor checks the lock
  return const_cast<c10::StorageImpl*>(storage)->_mutable_data_ptr_no_checks().get();
}

int64_t bytes_with_data(StorageId storage) {
  return address_of(storage) == nullptr ? 0 : storage->sym_nbytes().maybe_as_int().value_or(0);
}

c10::Storage storage_without_data(int64_t bytes, at::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), at::DataPtr(nullptr, device),
          c10::GetAllocator(device.type()), /*resizable=*/true};
}

void lock(const c10::Storage& storage, const std::string& message) {
  // Despite its name, this leaves the data where it is.
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void unlock(const c10::Storage& storage) { clear_access_error(*storage.unsafeGetStorageImpl()); }

bool is_locked(StorageId storage) { return storage->*lock_flag(); }

void check_unlocked(const c10::Storage& storage) { static_cast<void>(storage.data()); }

void move_data(const c10::Storage& from, const c10::Storage& to) {
  to.set_data_ptr_noswap(from.set_data_ptr(at::DataPtr(nullptr, from.device())));
}

c10::Storage borrow_data(const c10::Storage& storage) {
  void* data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), at::DataPtr(data, storage.device())};
}

bool is_lent(const c10::Storage& storage) {
  return !storage.resizable() && at::MapAllocator::fromDataPtr(storage.data_ptr()) == nullptr;
}

bool is_pinned(const c10::Storage& storage) {
  const void* address = storage.device().is_cpu() ? address_of(id_of(storage)) : nullptr;
  return address != nullptr && at::globalContext().isPinnedPtr(address);
}

void set_storage(const at::Tensor& tensor, c10::Storage storage) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
}

}  // namespace wholebatch
