#pragma once

// A kernel of the engine's own, compiled at its first use by the NVRTC that comes with PyTorch.
// The libraries are looked up at run time, so building needs no CUDA toolkit.

#include <c10/core/Device.h>

#include <map>
#include <mutex>
#include <span>

namespace wholebatch::ops {

class CudaKernel {
 public:
  /// `name` is an `extern "C" __global__` function of `source`, whose others are device functions.
  CudaKernel(const char* source, const char* name) : source_(source), name_(name) {}

  /// Queues it on the current stream, with threads for a loop over `count` elements. Returns false,
  /// after one warning, where it cannot be compiled.
  bool launch(c10::Device device, int64_t count, std::span<void*> arguments);

 private:
  void* function_for(c10::Device device);

  const char* source_;
  const char* name_;
  std::mutex mutex_;
  /// Null where compiling has failed.
  std::map<c10::DeviceIndex, void*> functions_;
};

}  // namespace wholebatch::ops
