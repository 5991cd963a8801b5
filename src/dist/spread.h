#pragma once

// A batch whose rows lie on several processes.
//
// Note [Spread]
// All processes have the same program, with the sizes of the global batch, and the same schedule.
// Each sweeps only its own rows, and plans that for its own budget. Whole values are replicas. So
// that they stay so, a sweep ends in a round of collectives, which combines the totals that it has
// completed and fills in the other processes' rows of what it has gathered. The rounds follow from
// the schedule and from who has which rows, so no choice of a plan can change them.

#include <map>
#include <vector>

#include "plan/problem.h"

namespace wholebatch::dist {

/// Who has which rows.
struct Spread final : plan::Sharing {
  /// By a batch's rows: where each process's begin, and then where the last one's end.
  using Bounds = std::map<int64_t, std::vector<int64_t>>;

  Spread(int own_rank, int count, Bounds known = {})
      : rank(own_rank), size(count), bounds(std::move(known)) {}

  ir::Rows share(int64_t rows, int of_rank) const;
  ir::Rows own(int64_t rows) const override { return share(rows, rank); }
  std::vector<Workspace> workspace(const plan::Program& program,
                                   const std::vector<plan::Group>& sweeps) const override;
  std::vector<int64_t> key() const override;

  int rank;
  int size;
  /// Any other batch starts from whole values, which all have, and is shared evenly.
  Bounds bounds;
};

}  // namespace wholebatch::dist
