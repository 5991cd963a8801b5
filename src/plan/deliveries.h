#pragma once

// When each delivery can be made. See Note [Deliveries].
//
// The steps of an optimizer each take more memory than they free, so they would all wait for the
// end, and every gradient with them. Instead they run as soon as what they start from is there.

#include <vector>

#include "plan/program.h"

namespace wholebatch::plan {

class Deliveries {
 public:
  explicit Deliveries(const Program& program);

  /// Call once for each op, when all of its results exist.
  void note_done(OpId id);
  /// The ops of the deliveries that have become possible since the last call, each in order.
  std::vector<OpId> take_ready();

 private:
  struct Waiting {
    /// The Output op, and the light ops that lead to it.
    std::vector<OpId> ops;
    int32_t missing = 0;
  };

  std::vector<Waiting> waiting_;
  /// For each op, the deliveries that wait for it.
  std::multimap<OpId, size_t> waiters_;
  std::vector<OpId> ready_;
};

}  // namespace wholebatch::plan
