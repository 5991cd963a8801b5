#pragma once

// Keep, recompute or spill: what happens to a split value that a later sweep needs.

#include <optional>
#include <vector>

#include "plan/schedule.h"

namespace wholebatch::plan {

/// A split slot that sweep `first` sets aside, for the sweeps after it up to `last`.
struct Stored {
  SlotId slot = kNone;
  int32_t first = 0;
  int32_t last = 0;
  bool spilled = false;

  bool operator==(const Stored&) const = default;
};

/// What is not listed is recomputed.
using Retention = std::vector<Stored>;

class Retainer {
 public:
  Retainer(const Program& program, const Schedule& schedule, const std::vector<OpCost>& costs);

  /// Whether any sweep needs a value of an earlier one.
  bool has_choices() const { return has_choices_; }

  /// Chooses what to store so that no more than `capacity` bytes are in memory at once. Gives up,
  /// with nothing, as soon as the sweeps' work alone exceeds `cost_limit`.
  std::optional<Retention> choose(int64_t capacity, bool may_spill, double cost_limit) const;

  /// The most bytes that a retention has in memory at once.
  int64_t peak_bytes(const Retention& retention) const;

 private:
  class Search;

  const Program& program_;
  const Schedule& schedule_;
  const std::vector<OpCost>& costs_;
  /// For each op, the first sweep that runs it.
  std::vector<int32_t> first_sweep_;
  /// For each slot, the later sweeps that read it even if nothing is ever recomputed, in order.
  std::vector<std::vector<int32_t>> reads_;
  bool has_choices_ = false;
};

}  // namespace wholebatch::plan
