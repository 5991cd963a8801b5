#pragma once

// The steps of a plan. Those of a sweep are written out only when they are needed, since with much
// recomputation all of them together grow as the square of the program.

#include <span>
#include <utility>
#include <vector>

#include "plan/retain.h"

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

  bool runs_op() const { return action == Action::Run || action == Action::Reduce; }
  bool arrives() const { return action == Action::Load || action == Action::Fetch; }
  auto operator<=>(const Step&) const = default;
};

struct Script {
  std::vector<Step> steps;
  /// For each step, the slots that nothing needs after it.
  Lists dying;
};

/// Writes what a sweep does for each micro-batch.
class ScriptWriter {
 public:
  /// All three must outlive it.
  ScriptWriter(const Program& program, const Schedule& schedule, const std::vector<Stored>& stored);

  Script write(int32_t sweep);

 private:
  /// The entry for a slot that this sweep reads or writes, or null.
  const Stored* find(SlotId id, int32_t sweep) const;
  bool is_first_sight(SlotId id) { return std::exchange(seen_[id], sight_) != sight_; }

  const Program& program_;
  const Schedule& schedule_;
  const std::vector<Stored>& stored_;
  /// For each slot, its first entry in `stored_`.
  std::vector<int32_t> first_entry_;
  ConeFinder cones_;
  std::vector<uint32_t> seen_;
  uint32_t sight_ = 0;
};

/// Fills in `dying` for the steps of a sweep.
void find_dying(const Program& program, Script& script);

/// Whether a step of a sweep brings a micro-batch from outside the device that is there already,
/// and so can be asked for early.
bool can_start_early(const Program& program, Step step);

/// Calls `touch(slot, is_new)` for each split slot that a step of a sweep reads or makes.
template <class Touch>
void for_pieces(const Program& program, Step step, Touch touch) {
  if (!step.runs_op()) {
    touch(step.id, step.arrives());
    return;
  }
  for (const SlotId input : program.inputs[step.id]) {
    if (program.slots[input].split) {
      touch(input, false);
    }
  }
  for (const SlotId slot : program.results(step.id)) {
    if (program.slots[slot].split) {
      touch(slot, true);
    }
  }
}

}  // namespace wholebatch::plan
