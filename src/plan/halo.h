#pragma once

// Which rows each step of a sweep covers, where its axis slides. See Note [Halos].
//
// Each value has its own number of rows there. A micro-batch owns the same share of each: its core.
// What is summed, gathered or stored is taken from the core, and the steps before that cover
// whatever more it takes to get the core right.

#include <vector>

#include "plan/script.h"

namespace wholebatch::plan {

/// In the rows of the step's cut, or of its slot.
struct Cover {
  /// What the step sums, gathers or stores. Empty if it does none of those.
  Rows core;
  /// What it makes or loads for later steps. Empty if they read nothing of it.
  Rows made;
  /// Where a sum slides: the rows of its `terms` operand that belong to this micro-batch.
  Rows terms;
};

/// The rows by which a sweep counts its micro-batches: the fewest that any of its cores is cut
/// from.
int64_t rows_of(const Program& program, const Script& script);

class Halos {
 public:
  explicit Halos(const Program& program) : program_(program), needs_(program.slots.size()) {}

  /// One for each step. `micro_batch` counts in `rows`, which is `rows_of` the script.
  const std::vector<Cover>& cover(const Script& script, int64_t rows, Rows micro_batch);

 private:
  void cover_call(OpId id, Cover& cover);

  const Program& program_;
  /// For each slot, the rows that the later steps read.
  std::vector<Rows> needs_;
  std::vector<Cover> covers_;
};

}  // namespace wholebatch::plan
