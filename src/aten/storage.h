#pragma once

// Storages below PyTorch's public interface: their identity, their memory, and the lock on it.

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace wholebatch {

/// Tells storages apart. It is not used again while a WeakStorage refers to the storage.
using StorageId = const c10::StorageImpl*;

/// Null for an empty handle. Unlike `is_alias_of`, it does not look at the data.
inline StorageId id_of(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }

class WeakStorage {
 public:
  explicit WeakStorage(const c10::Storage& storage) : impl_(storage.getWeakStorageImpl()) {}

  /// Empty if the storage is gone.
  c10::Storage lock() const { return {impl_.lock()}; }
  bool expired() const { return impl_.expired(); }
  size_t use_count() const { return impl_.use_count(); }
  StorageId id() const { return impl_._unsafe_get_target(); }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> impl_;
};

// These work on any tensor, placeholders and wrappers included, and do not throw.

/// Empty if the tensor has none.
const c10::Storage& storage_of(const at::Tensor& tensor);
/// Those of a sparse tensor's parts, or else the tensor's own.
std::vector<StorageId> storages_of(const at::Tensor& tensor);
/// Null if the storage has no data. It is for telling allocations apart, not for reading.
const void* address_of(StorageId storage);
/// Zero if the storage has no data.
int64_t bytes_with_data(StorageId storage);

/// A storage that has a size and a device but no data.
c10::Storage storage_without_data(int64_t bytes, at::Device device);

/// Makes every access to a storage's data pointer throw `message`, until it is unlocked.
void lock(const c10::Storage& storage, const std::string& message);
void unlock(const c10::Storage& storage);
bool is_locked(StorageId storage);
/// Throws the storage's message if it is locked.
void check_unlocked(const c10::Storage& storage);

/// Moves the memory of `from` into `to`, where every alias of `to` then sees it.
void move_data(const c10::Storage& from, const c10::Storage& to);

/// A second storage over the same memory, which works while the first is locked. It owns nothing.
c10::Storage borrow_data(const c10::Storage& storage);

/// Whether its memory belongs to another library, such as NumPy. Memory that is shared between
/// processes does not.
bool is_lent(const c10::Storage& storage);

/// Whether it is host memory that an accelerator copies from while the host goes on.
bool is_pinned(const c10::Storage& storage);

/// Points a tensor at another storage, with no operator and no look at the data.
void set_storage(const at::Tensor& tensor, c10::Storage storage);

}  // namespace wholebatch
