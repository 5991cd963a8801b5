#pragma once

// Gauges: process-wide counts that are cheap enough to read at every step. They show that memory
// grows, but not who holds it.

#include <c10/core/Device.h>

#include <chrono>
#include <optional>

#include "watch/counts.h"
#include "watch/host_count.h"

namespace wholebatch::watch {

enum class Gauge : uint8_t {
  HostBytes,  ///< Of CPU tensors.
  HostAllocations,
  Cohorts,      ///< Past steps of which a CPU tensor is alive. Batch sizes do not affect it.
  DeviceBytes,  ///< Of tensors on all accelerators.
  DeviceAllocations,
  Probes,   ///< The count that the caller passes to `Watcher::step`.
  Heap,     ///< In use from malloc, other than by tensors. Autograd's nodes are here.
  Mapped,   ///< Address space that malloc did not take. Batches from other processes are here.
  Objects,  ///< The number of the front end's objects.
  // The gauges below never start a search. They only confirm the growth of another.
  WholeHeap,  ///< In use from malloc, tensors included. It confirms `Heap`.
  /// Anonymous and shared pages, other than those of tensors. It confirms `Mapped`. Alone it would
  /// mislead, since it also follows malloc's fragmentation.
  Resident,
  End,
};

using Reading = Counts<Gauge>;

class Gauges {
 public:
  using CountObjects = int64_t (*)();

  explicit Gauges(CountObjects count_objects) : count_objects_(count_objects) {}

  /// Reading malloc's heap and the front end's takes time that grows with their size. If that is
  /// slow, they are read only now and then unless `is_exact`, and keep their last values between.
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
