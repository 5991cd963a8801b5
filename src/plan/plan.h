#pragma once

// A plan is plain data: the steps that compute a program's roots, and the memory that they take.

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "plan/script.h"

namespace wholebatch::plan {

struct Plan;

// Note [Nesting]
// Where one row of a sweep is too large, the sweep takes one row at a time, and what it does for a
// row is a graph of its own: its body. The same planner plans that in the memory that is left. The
// body's leaves are what the sweep reads. What it sums, gathers or stores are Output ops.
struct Body {
  /// A slot that is whole or stored, and the layout in which the body has one row of it, if any.
  struct Input {
    SlotId slot = kNone;
    Layout layout;
    bool is_fetched = false;
  };

  /// One result of a Reduce step, or the slot of a Keep or a Spill.
  struct Output {
    Step::Action action = Step::Action::Reduce;
    SlotId slot = kNone;
  };

  /// By the sources of the plan's Leaf ops, and of its Output ops.
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  /// The rows that have to be fetched or copied for it, which live as long as it runs.
  int64_t input_bytes = 0;
  /// The room in which it is found, inputs included.
  int64_t least_bytes = 0;
  std::shared_ptr<const Plan> plan;
};

/// Its barriers are in the schedule.
struct Sweep {
  AxisId axis = kNone;
  int64_t rows = 0;
  int64_t micro_batch = 0;
  /// The rows that this process sweeps.
  Rows own;
  /// Null unless it is nested.
  std::shared_ptr<const Body> body;
};

/// A sweep, or the whole ops between two.
struct Phase {
  double cost = 0;
  /// The whole values and what is stored, and the most with the work in progress.
  int64_t held_bytes = 0;
  int64_t peak_bytes = 0;
  bool is_sweep = false;
};

/// What is in memory at a plan's peak.
struct Census {
  enum class Use : uint8_t { Result, Accumulator, Activation, WeightCopy };

  struct Tensor {
    int64_t bytes = 0;
    Use use = Use::Activation;
    /// As it is held, so for a micro-batch with that one's rows.
    Shape sizes;
    NodeId source = kNone;
  };

  /// By use. The rest of the peak is what the running op takes besides.
  std::array<int64_t, 4> bytes{};
  /// The few largest, largest first.
  std::vector<Tensor> largest;
  /// The op that runs then, and the micro-batch of the innermost sweep, or zero.
  NodeId source = kNone;
  int64_t micro_batch = 0;
};

struct Plan {
  std::shared_ptr<const Program> program;
  std::shared_ptr<const Schedule> schedule;
  std::vector<Stored> stored;
  Script script;
  std::vector<Sweep> sweeps;
  std::vector<Phase> phases;

  /// Whether it stays inside its limits. If not, it is the plan that needs the least.
  bool fits = false;
  /// A limit under which a plan is found, if this one does not fit.
  int64_t least_bytes = 0;
  int64_t peak_bytes = 0;
  /// Where the peak lies: a step of the script, and for a sweep a step of that.
  int32_t peak_step = kNone;
  int32_t peak_inner_step = kNone;
  Census census;
  /// The peak if every op ran whole.
  int64_t unsplit_bytes = 0;
  /// Of the user's batch. Zero if no op has it.
  int64_t batch_rows = 0;
  int64_t spilled_bytes = 0;

  /// By the cost model: everything, the ops with their repetitions, and each op once.
  double cost = 0;
  double work = 0;
  double plain_work = 0;

  ScriptWriter writer() const { return {*program, *schedule, stored}; }
  /// Whether it cuts nothing but the user's batch.
  bool cuts_batch_alone() const;
};

/// One line a step. With `lines`, each also has its results' ids, shapes and bytes, and its line.
std::string to_string(const Plan& plan, const Lines& lines = {});

}  // namespace wholebatch::plan
