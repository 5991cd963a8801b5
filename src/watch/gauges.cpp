#include "watch/gauges.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "aten/allocators.h"
#include "common/limits.h"

#ifdef __APPLE__
#include <malloc/malloc.h>
#elif defined(__GLIBC__)
#include <malloc.h>
#endif

namespace wholebatch::watch {
namespace {

struct Heap {
  int64_t used = 0;
  int64_t mapped = 0;
};

/// Zero where malloc keeps no statistics.
Heap read_heap() {
#ifdef __APPLE__
  malloc_statistics_t heap{};
  malloc_zone_statistics(nullptr, &heap);
  return {static_cast<int64_t>(heap.size_in_use), static_cast<int64_t>(heap.size_allocated)};
#elif defined(__GLIBC__) && __GLIBC_MINOR__ >= 33
  const auto heap = mallinfo2();
  return {static_cast<int64_t>(heap.uordblks + heap.hblkhd),
          static_cast<int64_t>(heap.arena + heap.hblkhd)};
#else
  return {};
#endif
}

struct Pages {
  int64_t resident = 0;
  int64_t mapped = 0;
};

/// Zero where there is no /proc. Pages of files are left out, since the system can drop them.
Pages read_pages() {
  Pages pages;
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    const auto bytes = [&] { return std::stoll(line.substr(line.find(':') + 1)) << 10; };
    if (line.starts_with("VmSize:")) {
      pages.mapped = bytes();
    } else if (line.starts_with("RssAnon:") || line.starts_with("RssShmem:")) {
      pages.resident += bytes();
    }
  }
  return pages;
}

struct Accelerator {
  at::Device device;
  int64_t bytes;
  int64_t allocations;
};

/// This initializes no device.
std::vector<Accelerator> read_accelerators() {
  constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  std::vector<Accelerator> accelerators;
  if (at::getAccelerator() != at::kCUDA) {
    return accelerators;
  }
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(at::kCUDA));
  if (allocator == nullptr || !allocator->initialized()) {
    return accelerators;
  }
  for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    const auto stats = allocator->getDeviceStats(index);
    // `requested_bytes` is free of rounding, but some allocators leave it at zero.
    const int64_t requested = stats.requested_bytes[kAll].current;
    accelerators.push_back({{at::kCUDA, index},
                            requested > 0 ? requested : stats.allocated_bytes[kAll].current,
                            stats.allocation[kAll].current});
  }
  return accelerators;
}

}  // namespace

Reading Gauges::read_tensors() {
  const HostCount::Totals host = HostCount::totals();
  Reading& now = last_;
  now[Gauge::HostBytes] = host.bytes;
  now[Gauge::HostAllocations] = host.allocations;
  now[Gauge::Cohorts] = host.cohorts;
  now[Gauge::DeviceBytes] = now[Gauge::DeviceAllocations] = 0;
  for (const Accelerator& accelerator : read_accelerators()) {
    now[Gauge::DeviceBytes] += accelerator.bytes;
    now[Gauge::DeviceAllocations] += accelerator.allocations;
  }
  return now;
}

Reading Gauges::read(bool is_exact) {
  read_tensors();
  const HostCount::Totals host = HostCount::totals();
  const Pages pages = read_pages();
  Reading& now = last_;
  now[Gauge::Resident] = pages.resident - host.bytes;
  if (const auto start = std::chrono::steady_clock::now(); is_exact || start >= next_walk_) {
    constexpr std::chrono::microseconds kSlow(200);
    constexpr int kRestPerWalk = 400;
    const Heap heap = read_heap();
    now[Gauge::Objects] = count_objects_();
    const auto cost = std::chrono::steady_clock::now() - start;
    next_walk_ = cost < kSlow ? start : start + kRestPerWalk * cost;
    now[Gauge::Heap] = heap.used - (host.bytes - host.pooled_bytes);
    now[Gauge::WholeHeap] = heap.used;
    now[Gauge::Mapped] = pages.mapped - heap.mapped;
  }
  return now;
}

int64_t free_bytes(at::Device device) {
  return device.is_cuda() ? free_accelerator_bytes(device) : free_host_bytes();
}

std::optional<at::Device> fullest_accelerator() {
  const std::vector<Accelerator> accelerators = read_accelerators();
  const auto fullest = std::ranges::max_element(accelerators, {}, &Accelerator::bytes);
  return fullest == accelerators.end() ? std::nullopt : std::optional(fullest->device);
}

}  // namespace wholebatch::watch
