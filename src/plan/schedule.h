#pragma once

// The order of a program: which barriers share a sweep, which sweep comes when, and where the
// whole ops go between them. None of this depends on the budget.

#include <algorithm>
#include <vector>

#include "plan/cost.h"

namespace wholebatch::plan {

/// The barriers of one sweep, in program order. They lie on one axis. A sweep that ends between
/// layers can also have other ops here, which it runs for the sake of later sweeps.
using Group = std::vector<OpId>;

/// A whole op, or else a sweep.
struct Stage {
  OpId op = kNone;
  int32_t sweep = kNone;

  bool operator==(const Stage&) const = default;
};

struct Schedule {
  std::vector<Group> sweeps;  ///< In the order in which they run.
  std::vector<Stage> stages;
};

/// Puts each barrier into a sweep that computes its operands anyway, where there is one.
/// The groups come in an order in which they can run.
std::vector<Group> group_barriers(const Program& program, const std::vector<OpCost>& costs);

/// Divides the sweeps that need more than one `parts`th of all accumulators and remote weights. See
/// stages.cpp.
std::vector<Group> divide_sweeps(const Program& program, std::vector<Group> sweeps, int parts);

Schedule make_schedule(const Program& program, const std::vector<OpCost>& costs, int parts = 1);

/// Finds the split ops that a sweep has to run. Reusable, so that a search allocates little.
class ConeFinder {
 public:
  explicit ConeFinder(const Program& program)
      : program_(&program), visits_(program.ops.size(), 0) {}

  /// The ops behind `targets`, in program order, stopping at split slots that are `available`.
  template <class Available>
  const std::vector<OpId>& find(const Group& targets, Available available) {
    ++visit_;
    cone_.clear();
    std::ranges::for_each(targets, [&](OpId id) { add(id); });
    for (size_t next = 0; next < cone_.size();) {  // It grows on the way.
      for (const SlotId input : program_->inputs[cone_[next++]]) {
        if (program_->slots[input].split && !available(input)) {
          add(program_->slots[input].op);
        }
      }
    }
    std::ranges::sort(cone_);
    return cone_;
  }

  /// Whether the last search found this op.
  bool contains(OpId id) const { return visits_[id] == visit_; }

 private:
  void add(OpId id) {
    if (!contains(id)) {
      visits_[id] = visit_;
      cone_.push_back(id);
    }
  }

  const Program* program_;
  std::vector<uint32_t> visits_;
  uint32_t visit_ = 0;
  std::vector<OpId> cone_;
};

}  // namespace wholebatch::plan
