#pragma once

// Note [Regions]
// A region is a run of a sweep's steps that a compiler may turn into one function: elementwise
// work, copies and sums within a row. Products, draws and partial results stay with the engine. The
// plan is made as if there were no compiler. A region has all its inputs and outputs in memory at
// once, so it is compiled only where the budget has room for that.
//
// Compiled code rounds differently from ATen, and differently in each region. So what may lead to a
// tie is in none. See Note [Ties].

#include "plan/plan.h"

namespace wholebatch::run {

/// The steps of a script from `begin` up to `end`. Each runs an op with one split result.
struct Region {
  size_t begin = 0;
  size_t end = 0;
};

class RegionFinder {
 public:
  /// `slack` is the memory that the budget has beyond the plan's peak.
  RegionFinder(const plan::Plan& plan, int64_t slack);

  /// Reorders a sweep's script so that regions are long, and returns those that are worth it.
  std::vector<Region> find(const plan::Sweep& sweep, plan::Script& script) const;

  bool has_ties() const { return !is_tied_.empty(); }

 private:
  bool can_join(plan::Step step) const;
  /// `most_passed` other ops may go ahead of a region that they do not depend on.
  std::vector<Region> gather(std::vector<plan::Step>& steps, int most_passed) const;
  /// The bytes of pieces before each step, and then the most at any time.
  std::vector<int64_t> live_bytes(const plan::Sweep& sweep, const plan::Script& script) const;
  int64_t piece_bytes(const plan::Sweep& sweep, plan::SlotId id) const;

  const plan::Program& program_;
  int64_t slack_;
  std::vector<bool> is_tied_;
};

}  // namespace wholebatch::run
