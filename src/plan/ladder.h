#pragma once

// Note [Ladder of capacities]
// Retention is tried at a ladder of capacities that depends on the program alone. A larger budget
// sees the same rungs and more, and can only give each larger micro-batches. So its best plan is
// never costlier, whatever the heuristic does at any one rung.

#include <optional>
#include <vector>

#include "plan/retain.h"

namespace wholebatch::plan {

class Ladder {
 public:
  struct Rung {
    /// None for the last, which stores and spills nothing and makes nothing again.
    std::optional<int64_t> capacity;
    /// The least budget under which it is tried.
    int64_t from_bytes = 0;
    /// For a fine rung, the coarse one above it.
    int32_t coarse = kNone;
  };

  /// Without `is_fine`, it has only every fourth rung.
  Ladder(const Problem& problem, Moves moves, int64_t micro_batch, bool is_fine);

  /// From the highest.
  const std::vector<Rung>& rungs() const { return rungs_; }
  double least_cost() const { return retainer_.least_cost(); }

  /// Nothing if it costs more than the limit, or is not worth trying.
  std::optional<Retainer::Choice> choose(size_t rung, double cost_limit);

 private:
  const Problem& problem_;
  Retainer retainer_;
  std::vector<Rung> rungs_;
  /// For each coarse rung, once it is known.
  std::vector<std::optional<bool>> is_cheap_;
};

}  // namespace wholebatch::plan
