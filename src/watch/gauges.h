#pragma once

// What is read at every step. All of it is cheap, and none of it says who holds the memory.

#include <c10/core/Device.h>

#include <chrono>
#include <optional>

#include "watch/counts.h"
#include "watch/host_count.h"

namespace wholebatch::watch {

enum class Gauge : uint8_t {
  HostBytes,  ///< Of CPU tensors.
  HostAllocations,
  Cohorts,      ///< Past steps that left a CPU tensor. Batch sizes do not move it.
  DeviceBytes,  ///< Of tensors on all accelerators.
  DeviceAllocations,
  Probes,   ///< The caller's own count.
  Heap,     ///< In use from malloc, other than by tensors. Autograd's nodes are here.
  Mapped,   ///< Address space that malloc did not take. Batches from other processes are here.
  Objects,  ///< The number of the front end's objects.
  // The rest start no search.
  WholeHeap,  ///< It corroborates `Heap`.
  /// Anonymous and shared pages, other than those of tensors. It corroborates `Mapped`, and on its
  /// own rises and falls with malloc's fragmentation.
  Resident,
  End,
};

using Reading = Counts<Gauge>;

class Gauges {
 public:
  using CountObjects = int64_t (*)();

  explicit Gauges(CountObjects count_objects) : count_objects_(count_objects) {}

  /// Heaps are counted by walking them. Where that is slow, a reading that need not be exact
  /// repeats their last figures.
  Reading read(bool is_exact);
  /// Reads only the counters of tensors, which cost little. The others repeat their last figures.
  Reading read_tensors();

 private:
  CountObjects count_objects_;
  HostCount count_;
  Reading last_;
  std::chrono::steady_clock::time_point next_walk_;
};

/// What could still be allocated there.
int64_t free_bytes(at::Device device);
/// Of the accelerators in use, the one with the most bytes of tensors.
std::optional<at::Device> fullest_accelerator();

}  // namespace wholebatch::watch
