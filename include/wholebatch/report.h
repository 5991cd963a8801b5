#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "wholebatch/export.h"

namespace wholebatch {

/// One pass over the batch.
struct SweepReport {
  int64_t rows = 0;
  int64_t micro_batch = 0;
  /// What the pass was for, with the user's line.
  std::string cause;
};

/// An operator that took a split tensor whole for want of a rule.
struct WholeOp {
  std::string name;
  /// The user's file and line.
  std::string where;
  int64_t count = 1;
};

/// A stretch of the step as it was planned: a sweep, or the whole operators between two.
struct Phase {
  /// By the cost model. Only its ratio to the others has a meaning.
  double cost = 0;
  /// What is held throughout, and the most with the micro-batch or the operator at work.
  int64_t held_bytes = 0;
  int64_t peak_bytes = 0;
  bool is_sweep = false;
};

/// What a block did. Memory is that of the computing device, as growth since the block began.
struct Report {
  static constexpr int kJsonVersion = 1;

  std::string device = "cpu";
  /// The step was planned and not run.
  bool is_estimate = false;
  int64_t budget_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t predicted_bytes = 0;
  /// The predicted peak had nothing been split.
  int64_t unsplit_bytes = 0;
  int64_t graph_bytes = 0;
  int64_t spilled_bytes = 0;
  /// The work done over the work of running each operator once, by the cost model.
  double recompute_ratio = 1;
  int64_t counter_draws = 0;
  /// With `batch_across`: how many, and the bytes of their results on one process.
  int64_t collectives = 0;
  int64_t collective_bytes = 0;
  std::vector<WholeOp> whole_ops;
  std::vector<SweepReport> sweeps;
  std::vector<Phase> phases;

  WHOLEBATCH_API std::string to_table() const;
  WHOLEBATCH_API std::string to_json() const;
};

}  // namespace wholebatch
