#pragma once

// For tests, which must reach plans that no budget of theirs would call for.

#include <cstdint>

namespace wholebatch::plan {

struct Trial {
  /// If not zero, the axes, the nesting, the retention and the micro-batches are drawn from it.
  /// Some seeds also have a CPU start its transfers ahead, as an accelerator does.
  uint64_t seed = 0;
  /// The user's batch passes through factors that slide.
  bool batch_slides = false;
  /// With a compiler, no region is too small for it.
  bool compiles_all = false;
};

/// For all threads.
void set_trial(Trial trial);
Trial trial();

/// For benchmarks: the time that all threads have spent on finding plans, in the cache or anew.
double planning_seconds();
void add_planning_seconds(double seconds);

}  // namespace wholebatch::plan
