#include "aten/checksum.h"

#include <array>
#include <cstring>
#include <numeric>

#include "aten/internals.h"
#include "aten/tensor_type.h"

namespace wholebatch {
namespace {

uint64_t host_checksum(const at::Tensor& dense) {
  return checksum(
      std::string_view(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()));
}

/// Only the sums of the rows and columns of a table of the tensor's words come to the host.
uint64_t device_checksum(const at::Tensor& dense) {
  constexpr int64_t kColumns = 1024;
  constexpr int64_t kRowBytes = kColumns * sizeof(int32_t);
  const ir::Span span = geometry_of(dense).span();
  const TensorType type = bytes_type(span, dense.device());
  at::Tensor bytes = tensor_over(dense.storage(), type.geometry, type.element);
  if (span.begin % sizeof(int32_t) != 0) {
    bytes = bytes.clone();
  }
  const int64_t tabled = span.size() / kRowBytes * kRowBytes;
  uint64_t sum = host_checksum(bytes.slice(0, tabled).cpu());
  for (int64_t dim = 0; dim < 2 && tabled > 0; ++dim) {
    const at::Tensor table = bytes.slice(0, 0, tabled).view(at::kInt).view({-1, kColumns});
    sum = mixed(sum, host_checksum(table.sum(dim, /*keepdim=*/false, at::kInt).cpu()));
  }
  return sum;
}

}  // namespace

uint64_t checksum(std::string_view bytes) {
  std::array<uint64_t, 8> lanes{};
  const auto absorb = [&](size_t size) {
    decltype(lanes) words{};
    std::memcpy(words.data(), bytes.data(), size);
    bytes.remove_prefix(size);
    for (size_t i = 0; i < lanes.size(); ++i) {
      lanes.at(i) = mixed(lanes.at(i), words.at(i));
    }
  };
  while (bytes.size() >= sizeof(lanes)) {
    absorb(sizeof(lanes));
  }
  if (!bytes.empty()) {
    absorb(bytes.size());
  }
  return std::accumulate(lanes.begin(), lanes.end(), uint64_t{0}, mixed);
}

uint64_t checksum(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_meta()) {
    return 0;
  }
  const KernelScope scope;
  at::Tensor dense = unexpanded(tensor);
  dense = dense.is_non_overlapping_and_dense() ? dense : dense.contiguous();
  return dense.is_cpu() ? host_checksum(dense) : device_checksum(dense);
}

at::Tensor unexpanded(const at::Tensor& tensor) {
  at::Tensor view = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) == 0) {
      view = view.narrow(dim, 0, 1);
    }
  }
  return view;
}

}  // namespace wholebatch
