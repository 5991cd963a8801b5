#pragma once

// A plan is plain data: the steps that compute a program's roots, and the memory that they take.

#include <memory>
#include <string>
#include <vector>

#include "plan/spread.h"

namespace wholebatch::plan {

struct Step {
  enum class Action : uint8_t {
    Run,     ///< Runs op `id`. In a sweep, its partial results are dropped.
    Reduce,  ///< In a sweep, runs op `id` and combines its partial results into their totals.
    Sweep,   ///< Runs sweep `id`.
    Keep,    ///< In a sweep, copies the micro-batch of slot `id` into memory for later sweeps.
    Load,    ///< In a sweep, takes the micro-batch of slot `id` from what was kept.
    Spill,   ///< Writes slot `id` to disk: a micro-batch in a sweep, or else all of it.
    Fetch,   ///< Reads it back.
  };

  Action action = Action::Run;
  int32_t id = kNone;
  /// The slots that nothing needs after this step.
  std::vector<SlotId> dying;
};

struct Sweep {
  int64_t rows = 0;
  int64_t micro_batch = 0;
  /// The barrier that the rest of the step is waiting for.
  OpId cause = kNone;
  /// What is done for each micro-batch.
  std::vector<Step> steps;
  /// The rows that this process sweeps.
  Share own;
};

/// A sweep, or the whole ops between two.
struct Phase {
  double cost = 0;
  /// The whole values and what is stored, and the most with the work in progress.
  int64_t held_bytes = 0;
  int64_t peak_bytes = 0;
  bool is_sweep = false;
};

/// What a plan must respect.
struct Limits {
  int64_t bytes = 0;
  int64_t micro_batch = INT64_MAX;
  bool may_spill = false;
  int device = 0;
  Spread spread;
};

struct Plan {
  std::shared_ptr<const Program> program;
  std::vector<Step> steps;
  std::vector<Sweep> sweeps;
  std::vector<Phase> phases;
  /// For each sweep, if the batch is spread over processes.
  std::vector<Round> rounds;

  /// Whether it stays inside its limits. If not, only `least_bytes` and `hungriest` are set.
  bool fits = false;
  /// The peak with one row a micro-batch, and the op at which it occurs.
  int64_t least_bytes = 0;
  OpId hungriest = kNone;
  int64_t peak_bytes = 0;
  /// The peak if every op ran on the whole batch.
  int64_t unsplit_bytes = 0;
  int64_t spilled_bytes = 0;

  /// By the cost model: everything, the ops with their repetitions, and each op once.
  double cost = 0;
  double work = 0;
  double plain_work = 0;
};

/// One line a step, for tests and debugging.
std::string to_string(const Plan& plan);

}  // namespace wholebatch::plan
