#pragma once

#include <vector>

#include "plan/footprint.h"
#include "plan/plan.h"
#include "plan/retain.h"

namespace wholebatch::plan {

/// A sweep before its micro-batch size is known.
struct Draft {
  Sweep sweep;
  /// The memory that each step takes, on top of the whole values.
  std::vector<Footprint> footprints;
  /// The slots that it reads as a whole or from store, and those that it fills.
  std::vector<SlotId> reads;
  std::vector<SlotId> fills;
  double work = 0;
  double traffic = 0;
  double overhead = 0;
};

/// The steps of each sweep, given what is stored between them.
std::vector<Draft> draft_sweeps(const Program& program, const Schedule& schedule,
                                const std::vector<OpCost>& costs, const Retention& retention);

}  // namespace wholebatch::plan
