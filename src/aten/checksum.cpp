#include "aten/checksum.h"

#include <ATen/ops/cat.h>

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

/// The sums of the rows and columns of a table of the tensor's words, and the bytes left over.
void add_summary(const at::Tensor& dense, std::vector<at::Tensor>& parts) {
  constexpr int64_t kColumns = 1024;
  constexpr int64_t kRowBytes = kColumns * sizeof(int32_t);
  const ir::Span span = geometry_of(dense).span();
  const TensorType type = bytes_type(span, dense.device());
  at::Tensor bytes = tensor_over(dense.storage(), type.geometry, type.element);
  if (span.begin % sizeof(int32_t) != 0) {
    bytes = bytes.clone();
  }
  const int64_t tabled = span.size() / kRowBytes * kRowBytes;
  parts.push_back(bytes.slice(0, tabled));
  for (int64_t dim = 0; dim < 2 && tabled > 0; ++dim) {
    const at::Tensor table = bytes.slice(0, 0, tabled).view(at::kInt).view({-1, kColumns});
    parts.push_back(table.sum(dim, /*keepdim=*/false, at::kInt).view(at::kByte));
  }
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

std::vector<uint64_t> checksums(at::TensorList tensors) {
  const KernelScope scope;
  std::vector<uint64_t> sums(tensors.size());
  std::vector<at::Tensor> parts;
  std::vector<size_t> owners;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (!tensor.defined() || tensor.numel() == 0 || tensor.is_meta()) {
      continue;
    }
    at::Tensor dense = unexpanded(tensor);
    dense = dense.is_non_overlapping_and_dense() ? dense : dense.contiguous();
    if (dense.is_cpu()) {
      sums[index] = host_checksum(dense);
    } else {
      add_summary(dense, parts);
      owners.resize(parts.size(), index);
    }
  }
  if (!parts.empty()) {
    std::vector<at::Tensor> moved;
    std::ranges::transform(parts, std::back_inserter(moved),
                           [&](const at::Tensor& part) { return part.to(parts[0].device()); });
    const at::Tensor all = at::cat(moved).cpu();
    int64_t start = 0;
    for (size_t part = 0; part < parts.size(); start += parts[part++].numel()) {
      uint64_t& sum = sums[owners[part]];
      sum = mixed(sum, host_checksum(all.narrow(0, start, parts[part].numel())));
    }
  }
  return sums;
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
