#pragma once

// Looking at the memory of any tensor, placeholders and wrappers included, without an exception.

#include <ATen/core/Tensor.h>

#include <vector>

namespace wholebatch {

/// Empty if the tensor has none.
const c10::Storage& storage_of(const at::Tensor& tensor);
/// Those of a sparse tensor's parts, or else the tensor's own.
std::vector<c10::StorageImpl*> storages_of(const at::Tensor& tensor);

/// Null if the storage has no data. It is for telling allocations apart, not for reading.
const void* address_of(c10::StorageImpl& storage);
/// Zero if the storage has no data.
int64_t bytes_with_data(c10::StorageImpl& storage);

}  // namespace wholebatch
