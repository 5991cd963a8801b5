#pragma once

// The values that reads in mid-step have computed, and that later evaluations start from.

#include <map>

#include "block/evaluation.h"
#include "block/reporter.h"
#include "record/storages.h"
#include "run/executor.h"

namespace wholebatch {

class Held {
 public:
  Held(const Options& options, record::Trace& trace, Account& account, Reporter& reporter)
      : options_(options), trace_(trace), account_(account), reporter_(reporter) {}

  /// The whole values of a step that later evaluations would otherwise compute again. `live` are
  /// the values that are still referred to.
  Values worth_holding(const passes::Extract& step, const Values& live) const;

  void hold(ir::ValueId id, at::Tensor data);
  /// Null if it is not held.
  const run::Data* find(ir::ValueId id) const;
  /// Those that show a selection, and so may have to be made again. See Note [Selections that
  /// last].
  const Values& selections() const { return selections_; }
  /// Has a selection computed again.
  void forget(ir::ValueId selection);
  void clear();

  /// For each value, whether computing `roots` could need it. Lets go of the held ones that it
  /// could not.
  std::vector<bool> keep_reachable(Values roots);
  /// With `spill=`, moves all but a share of the budget to disk.
  void spill_most();
  /// Null without `spill=`.
  run::Spill* spill();

  /// Drops all nodes that `roots` do not need. Returns the new id of each value, or kNone.
  Values compact_trace(const Values& roots);

 private:
  const Options& options_;
  record::Trace& trace_;
  Account& account_;
  Reporter& reporter_;
  std::unique_ptr<run::Spill> spill_;
  std::map<ir::ValueId, run::Data> data_;
  Values selections_;
};

}  // namespace wholebatch
