#pragma once

// The memory that ops take while they run. This mirrors what the executor does.

#include <span>

#include "plan/halo.h"

namespace wholebatch::plan {

/// An amount as a function of the micro-batch size.
struct Footprint {
  double fixed = 0;
  double per_row = 0;

  double at(int64_t rows) const { return fixed + per_row * static_cast<double>(rows); }
  Footprint& operator+=(Footprint other);
  Footprint& operator-=(Footprint other);
};

/// What a whole op takes on top of its inputs: results and kernel workspace. `reusable` are its
/// inputs that die with it and that own their memory.
int64_t working_set(const Program& program, OpId id, std::span<const SlotId> reusable);

/// What a sweep takes, on top of the values that wait between sweeps.
struct Demand {
  /// The rows by which it counts.
  int64_t rows = 0;
  /// The bytes at those of its steps at which the peak can lie, with the index of each.
  std::vector<std::pair<Footprint, int32_t>> peaks;
  /// The cost of its ops, of moving values, and of each micro-batch.
  double work = 0;
  double traffic = 0;
  double overhead = 0;
  /// The part of that which is the work of Local ops.
  double local_work = 0;
};

class Surveyor {
 public:
  explicit Surveyor(const Problem& problem);

  Demand survey(const Script& script);
  /// After a survey, the size of a micro-batch of a slot that the script makes or loads.
  Footprint piece_of(SlotId id) const { return pieces_[id]; }

 private:
  std::vector<Footprint> shares_of(const Script& script, int64_t rows);
  Footprint transient(Step step, Footprint share, std::span<const SlotId> dying) const;
  bool is_cropped(OpId id, SlotId input, Footprint share) const;

  const Problem& problem_;
  const Program& program_;
  Halos halos_;
  /// For each slot: the memory that its micro-batch owns, and that one's share of the whole.
  std::vector<Footprint> pieces_;
  std::vector<Footprint> shares_;
};

}  // namespace wholebatch::plan
