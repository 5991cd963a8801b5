#pragma once

// Note [Ladder of capacities]
// Retention is tried at a ladder of capacities that depends on the program alone. A larger budget
// sees the same rungs and more, and can only give each larger micro-batches. So its best plan is
// never costlier, whatever the heuristic does at any one rung.
//
// Every fourth rung is coarse. A plan counts as no cheaper than the retention of any coarse rung
// above its own, which also depends on the program alone. So a search ends where retention alone
// costs more than the best plan, and its tries do not grow in number with the program.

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
    bool is_coarse = true;
  };

  /// Without `is_fine`, it has only every fourth rung.
  Ladder(const Problem& problem, Moves moves, const Limits& limits, bool is_fine);

  /// From the highest.
  const std::vector<Rung>& rungs() const { return rungs_; }
  double least_cost() const { return retainer_.least_cost(); }
  int64_t unavoidable_bytes() const { return retainer_.unavoidable_bytes(); }

  /// What a plan at this rung counts as costing, at the least. Once that is known to be above the
  /// limit, it is worked out no further.
  double least_cost_at(size_t rung, double cost_limit);
  /// Nothing if it costs more than the limit, or is not worth trying.
  std::optional<Retainer::Choice> choose(size_t rung, double cost_limit);

 private:
  /// What is known of the cost of a rung's choice: that it is no less, or that it is just this.
  struct Bound {
    double cost = 0;
    bool is_exact = false;
  };

  std::optional<Retainer::Choice> retain(size_t rung, double cost_limit);

  const Problem& problem_;
  Retainer retainer_;
  std::vector<Rung> rungs_;
  std::vector<Bound> bounds_;
};

}  // namespace wholebatch::plan
