// Accelerator memory, through the interface that PyTorch's caching allocators share.

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <utility>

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
  void enter() override {}
  void leave() override {}

  void check() override {
    if (const int64_t seen = sample(); seen > limit_) {
      throw Overrun(seen);
    }
  }

 private:
  static constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);

  c10::CachingAllocator::Stat allocated() const {
    return allocator_->getDeviceStats(device_.index()).allocated_bytes[kAll];
  }

  /// The allocator's own peak belongs to the user and is not reset. It shows a kernel's workspace
  /// only when that sets a new record.
  int64_t sample() {
    const auto now = allocated();
    const int64_t highest = now.peak > std::exchange(record_, now.peak) ? now.peak : now.current;
    peak_ = std::max(peak_, highest - entry_.current);
    return highest - entry_.current;
  }

  at::Device device_;
  c10::DeviceAllocator* allocator_;
  c10::CachingAllocator::Stat entry_;
  int64_t record_;
  int64_t peak_ = 0;
  int64_t limit_ = INT64_MAX;
};

}  // namespace

std::unique_ptr<Memory> accelerator_memory(at::Device device) {
  return std::make_unique<AcceleratorMemory>(device);
}

bool is_supported(at::Device device) { return device.is_cpu() || device.is_cuda(); }

}  // namespace wholebatch::run
