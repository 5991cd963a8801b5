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
};

/// For all threads.
void set_trial(Trial trial);
Trial trial();

}  // namespace wholebatch::plan
