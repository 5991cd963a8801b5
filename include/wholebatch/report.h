#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "wholebatch/export.h"

namespace wholebatch {

/// One pass along an axis.
struct SweepReport {
  int64_t rows = 0;
  int64_t micro_batch = 0;
  /// What the pass was for, with the user's line.
  std::string cause;
  /// "batch", or one that the planner chose, such as "dimension 1 of [1, 8192, 256]".
  std::string axis = "batch";
  /// How many sweeps it lies inside. It runs for each row of the last one before it that has less.
  int64_t depth = 0;
};

struct LargeTensor {
  int64_t bytes = 0;
  /// As it is held: a micro-batch has only its own rows.
  std::vector<int64_t> shape;
  /// The operator that made it, with the user's line.
  std::string cause;
};

/// What is in memory at a step's predicted peak.
struct Breakdown {
  /// The gradients and other results that are finished, and the sums that are not.
  int64_t gradient_bytes = 0;
  int64_t accumulator_bytes = 0;
  int64_t activation_bytes = 0;
  /// What is computed from weights alone, such as their casts.
  int64_t weight_copy_bytes = 0;
  /// What the running operator takes besides its results.
  int64_t workspace_bytes = 0;
  int64_t graph_bytes = 0;
  /// What the block had made before: the results of reads, and of operators that ran at once.
  int64_t earlier_bytes = 0;
  std::vector<LargeTensor> largest;

  /// A line for each part that is not empty, and for each of the largest tensors.
  WHOLEBATCH_API std::string to_table() const;
};

/// An operator that took a split tensor whole for want of a rule.
struct WholeOp {
  std::string name;
  /// The user's file and line.
  std::string where;
  int64_t count = 1;
};

/// Large values of one shape and one line that were in memory whole, and not in pieces.
struct WholeValue {
  /// Of one of them.
  int64_t bytes = 0;
  std::vector<int64_t> shape;
  /// The operator that made them, with the user's line.
  std::string cause;
  std::string reason;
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
  Breakdown breakdown;
  /// The most bytes first.
  std::vector<WholeValue> whole_values;

  WHOLEBATCH_API std::string to_table() const;
  WHOLEBATCH_API std::string to_json() const;
};

}  // namespace wholebatch
