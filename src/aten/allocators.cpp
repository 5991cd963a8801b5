#include "aten/allocators.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <mutex>

namespace wholebatch {
namespace {

/// See Note [CPU allocators].
struct Chain {
  /// Never destroyed, since tensors are freed until the process ends.
  static Chain& get() {
    static Chain& chain = *new Chain;
    return chain;
  }

  c10::Allocator* system = c10::GetCPUAllocator();
  std::atomic<c10::Allocator*> pool_or_system = system;
  std::mutex installing;
  bool has_counter = false;
};

}  // namespace

c10::Allocator& system_allocator() { return *Chain::get().system; }
c10::Allocator& pool_or_system_allocator() { return *Chain::get().pool_or_system; }

void install_pool(c10::Allocator& pool) {
  Chain& chain = Chain::get();
  const std::scoped_lock lock(chain.installing);
  chain.pool_or_system = &pool;
  if (!chain.has_counter) {
    c10::SetCPUAllocator(&pool, UINT8_MAX);
  }
}

void install_counter(c10::Allocator& counter) {
  Chain& chain = Chain::get();
  const std::scoped_lock lock(chain.installing);
  chain.has_counter = true;
  c10::SetCPUAllocator(&counter, UINT8_MAX);
}

int64_t free_accelerator_bytes(at::Device device) {
  constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(device.type());
  const auto stats = allocator->getDeviceStats(device.index());
  const int64_t cached = stats.reserved_bytes[kAll].current - stats.allocated_bytes[kAll].current;
  return static_cast<int64_t>(allocator->getMemoryInfo(device.index()).first) + cached;
}

}  // namespace wholebatch
