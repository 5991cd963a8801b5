// Accelerator memory, through the interface that PyTorch's caching allocators share. They cannot be
// made to refuse, so an overrun is found after the operator that caused it.

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "aten/allocation_probe.h"
#include "aten/allocators.h"
#include "run/memory.h"

namespace wholebatch::run {
namespace {

class AcceleratorMemory final : public Memory {
 public:
  explicit AcceleratorMemory(at::Device device)
      : device_(device),
        allocator_(c10::getDeviceAllocator(device.type())),
        entry_(allocated()),
        record_(entry_.peak) {}

  at::Device device() const override { return device_; }

  int64_t free_bytes() const override { return free_accelerator_bytes(device_); }
  int64_t used() const override { return allocated().current - entry_.current; }

  int64_t take_peak() override {
    sample();
    return std::exchange(peak_, used());
  }

  void set_limit(int64_t bytes) override { limit_ = bytes; }
  void enter() override { probes().emplace_back(device_, probed_); }
  void leave() override { probes().pop_back(); }

  void check() override {
    sample();
    const int64_t seen = std::exchange(unchecked_, 0);
    if (seen <= limit_) {
      return;
    }
    const int64_t before = used();
    if (!Relief::ask() || seen - (before - used()) > limit_) {
      throw Overrun(seen);
    }
  }

  void excuse_workspace() override {
    sample();
    unchecked_ = 0;
  }

 private:
  static constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);

  static std::vector<AllocationProbe>& probes() {
    thread_local std::vector<AllocationProbe> probes;
    return probes;
  }

  c10::CachingAllocator::Stat allocated() const {
    return allocator_->getDeviceStats(device_.index()).allocated_bytes[kAll];
  }

  /// Where the probe sees nothing, a kernel's workspace shows only if it sets a new record.
  void sample() {
    const auto now = allocated();
    const int64_t highest = now.peak > std::exchange(record_, now.peak) ? now.peak : now.current;
    const int64_t seen = std::max(highest, probed_->exchange(0)) - entry_.current;
    unchecked_ = std::max(unchecked_, seen);
    peak_ = std::max(peak_, seen);
  }

  at::Device device_;
  c10::DeviceAllocator* allocator_;
  c10::CachingAllocator::Stat entry_;
  int64_t record_;
  std::shared_ptr<std::atomic<int64_t>> probed_ = std::make_shared<std::atomic<int64_t>>(0);
  /// The most that was in use since the last `check`, and since the last `take_peak`.
  int64_t unchecked_ = 0;
  int64_t peak_ = 0;
  int64_t limit_ = INT64_MAX;
};

}  // namespace

std::unique_ptr<Memory> accelerator_memory(at::Device device) {
  return std::make_unique<AcceleratorMemory>(device);
}

bool is_supported(at::Device device) { return device.is_cpu() || device.is_cuda(); }

}  // namespace wholebatch::run
