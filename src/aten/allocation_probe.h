#pragma once

// Sees each allocation that this thread makes on an accelerator.
//
// The caching allocator keeps one peak for the whole process, which belongs to the user. It also
// tells the thread's profiler of every allocation. A probe takes the place of a profiler that is
// switched off. Under a real one it sees nothing, unless it hides that one.

#include <c10/core/Device.h>

#include <atomic>
#include <memory>

namespace wholebatch {

class AllocationProbe {
 public:
  /// While it lives, it raises `peak` to the bytes that the process has on the device.
  AllocationProbe(c10::Device device, std::shared_ptr<std::atomic<int64_t>> peak,
                  bool hides_profiler = false);

 private:
  std::shared_ptr<const void> installed_;
};

}  // namespace wholebatch
