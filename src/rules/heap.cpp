// What CPU kernels take from malloc. The allocator can neither count nor refuse that, so it is
// stated here. The figures are upper bounds on what ATen and MKL were measured to take.

#include <bit>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

/// A value with its index, after padding.
constexpr int64_t kPair = 16;

/// A kernel that takes `bytes` for each element of a lane along "dim".
HeapUse heap_along_dim(const Call& call, int64_t bytes) {
  const at::Tensor self = call.tensor("0");
  const int64_t size = self.dim() == 0 ? 1 : self.size(call.dims("dim", self.dim()).at(0));
  return {.lane_bytes = bytes * size, .lane_size = size};
}

/// One that takes `bytes` for each element of an operand, on one thread.
HeapUse in_all(const at::Tensor& tensor, int64_t bytes) {
  return {.lane_bytes = bytes * tensor.numel(), .lane_size = tensor.numel()};
}

HeapUse pairs(const Call& call) { return heap_along_dim(call, kPair); }

/// A radix sort of integers copies its pairs, and a merge sort half of them.
HeapUse sort(const Call& call) {
  return heap_along_dim(call, call.tensor("self").is_floating_point() ? kPair / 2 : kPair);
}

HeapUse median(const Call& call) {
  return call.has("dim") ? heap_along_dim(call, sizeof(int64_t)) : HeapUse{};
}

/// In half precision, a lane is converted to float32.
HeapUse softmax_heap(const Call& call) {
  const at::ScalarType dtype = call.tensor("0").scalar_type();
  return partial_dtype(dtype) == dtype ? HeapUse{} : heap_along_dim(call, sizeof(float));
}

/// Older versions of PyTorch, and `isin`, find the distinct values with a hash table.
constexpr int64_t kHashedElement = 48;

HeapUse unique(const Call& call) {
  const at::Tensor self = call.tensor("self");
  if (!call.has("dim")) {
    return in_all(self, call.op().schema().name().ends_with("consecutive") ? 0 : kHashedElement);
  }
  constexpr int64_t kTensorObject = 320;  // One is made for each slice.
  return {.shared_bytes = heap_along_dim(call, kTensorObject).lane_bytes};
}

HeapUse isin(const Call& call) {
  // Against a few test elements, the kernel just compares.
  constexpr int64_t kFew = 10;
  if (!call["0"].isTensor() || !call["1"].isTensor() || call.tensor("1").numel() < kFew) {
    return {};
  }
  HeapUse heap = in_all(call.tensor("0"), kHashedElement);
  heap.shared_bytes = kHashedElement * call.tensor("1").numel();
  return heap;
}

HeapUse embedding_bag(const Call& call) {
  return {.shared_bytes = kPair * call.tensor("indices").numel()};
}

bool has_small_factors(int64_t length) {
  for (const int64_t prime : {2, 3, 5, 7, 11, 13}) {
    while (length > 1 && length % prime == 0) {
      length /= prime;
    }
  }
  return length <= 1;
}

/// Tables of roots are shared, and each thread has buffers. A length with a large prime factor is
/// transformed by a convolution of at least twice its size, which is Bluestein's algorithm.
HeapUse fft_heap(const Call& call) {
  const at::Tensor self = call.tensor("self");
  const auto complex =
      2 * static_cast<int64_t>(c10::elementSize(c10::toRealValueType(self.scalar_type())));
  const std::vector<int64_t> dims = call.dims("dim", self.dim());
  HeapUse heap;
  for (const int64_t dim : dims) {
    const bool is_halved = dim == dims.back() && call.has("last_dim_size");
    const int64_t length = is_halved ? call.integer("last_dim_size") : self.size(dim);
    const int64_t padded =
        has_small_factors(length)
            ? length
            : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length)));
    heap.shared_bytes += complex * (padded + length);
    heap.lane_bytes += complex * 2 * padded;
    heap.lane_size = std::max(heap.lane_size, self.size(dim));
  }
  return heap;
}

/// An index that is expanded along the columns is sorted, with a copy.
void scatter_rows(Builder& builder) {
  const int32_t index = builder.operand("index");
  const ir::Geometry& geometry = builder.operand_geometry(index);
  if (builder.tensor("index").is_cpu() && geometry.rank() > 1 && geometry.strides.back() == 0) {
    builder.kernel().operands[index].workspace += 2 * kPair * geometry.sizes[0];
  }
}

}  // namespace

void add_heap(Table& table) {
  const auto add = [&](Table::Names names, const Heap& heap) {
    for (const char* name : names) {
      table[name].heap = heap;
    }
  };
  add({"topk", "mode"}, pairs);
  add({"sort"}, sort);
  add({"median", "nanmedian"}, median);
  add({"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data",
       "_log_softmax_backward_data"},
      softmax_heap);
  add({"_unique", "_unique2", "unique_consecutive", "unique_dim", "unique_dim_consecutive"},
      unique);
  add({"isin"}, isin);
  add({"_embedding_bag", "_embedding_bag_forward_only"}, embedding_bag);
  add({"_fft_c2c", "_fft_r2c", "_fft_c2r"}, fft_heap);
  table.extend({"scatter_add", "scatter_reduce"}, scatter_rows);
}

}  // namespace wholebatch::rules
