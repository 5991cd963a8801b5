#pragma once

// The cost model. Plans are ranked by it and never by timings, so that a step repeats bit for bit.
// Costs are nominal seconds: only their ratios matter.

#include <cstdint>
#include <vector>

#include "plan/device.h"
#include "plan/program.h"

namespace wholebatch::plan {

struct OpCost {
  /// Running the op over the full batch once.
  double work = 0;
  /// What each micro-batch adds: the call, and a pass over the tensors that are not split.
  double overhead = 0;
  /// The part of that which is the work of Local ops.
  double local_work = 0;
};

/// The cost of running a signature on the full batch, not counting its operands' traffic.
double work_of(const Signature& signature);

std::vector<OpCost> op_costs(const Program& program);

/// The cost of setting a value aside once, and of reading it back once.
double store_cost(const Slot& slot, bool spilled);
double load_cost(const Slot& slot, bool spilled);

}  // namespace wholebatch::plan
