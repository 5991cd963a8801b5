#pragma once

#include <cstdint>

namespace wholebatch::watch {

/// While a `HostCount` exists, each CPU tensor that any thread allocates is counted until it is
/// freed. A forked process counts no new tensors until it makes its own `HostCount`.
class HostCount {
 public:
  struct Totals {
    int64_t bytes = 0;
    /// The part of `bytes` that came from the pool of budget blocks, and not from malloc.
    int64_t pooled_bytes = 0;
    int64_t allocations = 0;
    /// How many past steps have an allocation that is still alive.
    int64_t cohorts = 0;
  };

  HostCount();
  HostCount(const HostCount&) = delete;
  HostCount& operator=(const HostCount&) = delete;
  ~HostCount();

  static void next_step();
  static Totals totals();
  static bool includes(const void* data);

 private:
  int process_;
};

}  // namespace wholebatch::watch
