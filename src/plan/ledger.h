#pragma once

// The memory of the values that wait between steps, as a plan's script goes by.

#include <vector>

#include "plan/plan.h"

namespace wholebatch::plan {

class Ledger {
 public:
  /// The plan needs its script and what is stored.
  Ledger(const Problem& problem, const Plan& plan);

  /// Takes in what a step holds from its start. For a sweep, that is all that it fills.
  void begin(int32_t index);
  /// Takes in an op's results, and lets go of what dies.
  void end(int32_t index);

  int64_t bytes() const { return total_; }
  int64_t bytes(SlotId id) const { return bytes_[id]; }
  /// Whether the slot is a total that is not complete.
  bool is_open(SlotId id) const { return is_open_[id]; }

 private:
  void resize(SlotId id, int64_t bytes) { total_ += bytes - std::exchange(bytes_[id], bytes); }
  void open_results(OpId id);

  const Problem& problem_;
  const Program& program_;
  const Plan& plan_;
  /// For each sweep, the slots that it keeps in memory.
  std::vector<std::vector<SlotId>> kept_;
  std::vector<int64_t> bytes_;
  std::vector<bool> is_open_;
  int64_t total_ = 0;
};

}  // namespace wholebatch::plan
