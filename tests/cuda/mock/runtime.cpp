// The CUDA runtime and driver, for one device. Its memory is host memory that is mapped and never
// touched, so it takes no pages. Only small copies are carried out.

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "state.h"

namespace {

using mock::Counter;

constexpr size_t kLargestCopy = 1 << 16;
constexpr int kProcessors = 132;
constexpr int kSharedBytes = 48 << 10;
constexpr int kMostSharedBytes = 227 << 10;

size_t capacity() { return mock::setting("CUDA_MOCK_MIB", 80 << 10) << 20; }
int capability() { return static_cast<int>(mock::setting("CUDA_MOCK_MAJOR", 9)); }

cudaError_t counted(Counter counter, size_t amount = 1) {
  mock::add(counter, static_cast<int64_t>(amount));
  return cudaSuccess;
}

template <class T, class Value>
cudaError_t answer(T* out, Value value) {
  *out = static_cast<T>(value);
  return cudaSuccess;
}

class Heap {
 public:
  cudaError_t allocate(void** out, size_t bytes, size_t limit) {
    constexpr size_t kAlignment = 2 << 20;
    const std::scoped_lock lock(mutex_);
    size_t mapped = bytes + kAlignment;
    void* start = used_ + bytes > limit ? MAP_FAILED
                                        : mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      mock::add(Counter::RefusedAllocations);
      return cudaErrorMemoryAllocation;
    }
    *out = std::align(kAlignment, bytes, start, mapped);
    blocks_[static_cast<char*>(*out)] = bytes;
    used_ += bytes;
    return cudaSuccess;
  }

  void release(void* address) {
    const std::scoped_lock lock(mutex_);
    if (const auto block = blocks_.extract(static_cast<char*>(address))) {
      munmap(address, block.mapped());
      used_ -= block.mapped();
    }
  }

  bool holds(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto* byte = static_cast<const char*>(address);
    const auto block = blocks_.lower_bound(byte);
    return block != blocks_.end() && byte < block->first + block->second;
  }

  size_t used() const { return used_; }

 private:
  std::mutex mutex_;
  std::map<const char*, size_t, std::greater<>> blocks_;
  size_t used_ = 0;
};

// PyTorch frees memory while the process ends, so these are never destroyed.
Heap& device() {
  static auto& heap = *new Heap;
  return heap;
}

Heap& pinned() {
  static auto& heap = *new Heap;
  return heap;
}

int do_nothing() { return 0; }

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int /*device*/) {
  return answer(out, cudaDeviceProp{.name = "CUDA mock",
                                    .totalGlobalMem = capacity(),
                                    .sharedMemPerBlock = kSharedBytes,
                                    .regsPerBlock = 1 << 16,
                                    .warpSize = 32,
                                    .maxThreadsPerBlock = 1024,
                                    .maxThreadsDim = {1024, 1024, 64},
                                    .maxGridSize = {INT32_MAX, 65535, 65535},
                                    .major = capability(),
                                    .multiProcessorCount = kProcessors,
                                    .unifiedAddressing = 1,
                                    .memoryBusWidth = 5120,
                                    .l2CacheSize = 50 << 20,
                                    .maxThreadsPerMultiProcessor = 2048,
                                    .sharedMemPerMultiprocessor = kMostSharedBytes + 1024,
                                    .regsPerMultiprocessor = 1 << 16,
                                    .sharedMemPerBlockOptin = kMostSharedBytes,
                                    .maxBlocksPerMultiProcessor = 32});
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const std::map<cudaDeviceAttr, int> known{
      {cudaDevAttrComputeCapabilityMajor, capability()},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, kProcessors},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxSharedMemoryPerBlock, kSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMostSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kMostSharedBytes + 1024}};
  return answer(value, known.contains(attribute) ? known.at(attribute) : 1024);
}

cudaError_t cudaMalloc(void** out, size_t bytes) {
  return device().allocate(out, bytes, capacity());
}

cudaError_t cudaFree(void* address) {
  device().release(address);
  return counted(Counter::Waits);
}

cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned /*flags*/) {
  return pinned().allocate(out, bytes, SIZE_MAX);
}

cudaError_t cudaFreeHost(void* address) {
  pinned().release(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity();
  return answer(free, *total - std::min(*total, device().used()));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  const auto on_host = pinned().holds(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return answer(out,
                cudaPointerAttributes{device().holds(address) ? cudaMemoryTypeDevice : on_host});
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes <= kLargestCopy) {
    std::memmove(to, from, bytes);
  }
  if (kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToHost) {
    return counted(Counter::Launches);
  }
  counted(Counter::BytesOnSideStreams, stream != nullptr ? bytes : 0);
  return counted(kind == cudaMemcpyHostToDevice ? Counter::BytesToDevice : Counter::BytesToHost,
                 bytes);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return counted(Counter::Waits);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t /*stream*/) {
  if (bytes <= kLargestCopy) {
    std::memset(to, value, bytes);
  }
  return counted(Counter::Launches);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned /*flags*/, int /*priority*/) {
  return answer(out, mock::new_handle());
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned /*flags*/) {
  return answer(out, static_cast<void*>(&device()));
}

cudaError_t cudaEventDestroy(cudaEvent_t /*event*/) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void* /*function*/) {
  return answer(out, cudaFuncAttributes{.maxThreadsPerBlock = 1024,
                                        .numRegs = 32,
                                        .ptxVersion = 10 * capability(),
                                        .binaryVersion = 10 * capability()});
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* /*function*/,
                                                          int /*threads*/, size_t /*shared*/) {
  return answer(blocks, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* /*function*/, int /*threads*/, size_t /*shared*/, unsigned /*flags*/) {
  return answer(blocks, 2);
}

int cuCtxGetCurrent(void** context) { return answer(context, &device()); }

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

/// Counts the modules that are machine code.
int cuModuleLoadData(void** module, const void* image) {
  counted(Counter::Modules, std::memcmp(image, "\177ELF", 4) == 0 ? 1 : 0);
  return answer(module, &device());
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  const std::map<std::string_view, void*> known{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(cuDevicePrimaryCtxGetState)}};
  *function = known.contains(name) ? known.at(name) : reinterpret_cast<void*>(do_nothing);
  return status != nullptr ? answer(status, cudaDriverEntryPointSuccess) : cudaSuccess;
}

}  // extern "C"
