#pragma once

// The values that reads in mid-step have computed, and that later evaluations start from.
//
// Note [Spares]
// What is whole anyway is held for good, and the graph behind it is dropped. Other values are held
// as spares: the graph behind them stays, so they can be given up whenever room is short, even in
// the middle of an operator that runs at once. They never make a step fail that fits without them.
//
// - While a read can run uncut and leave all that is still referred to, it does. So a step that
//   fits computes nothing twice.
// - Otherwise a read leaves what it had to compute again for its new work. The next read starts
//   from there, and so `n` reads cost two passes and not `n`.

#include <map>
#include <unordered_map>

#include "block/evaluation.h"
#include "block/reporter.h"
#include "record/storages.h"
#include "run/executor.h"

namespace wholebatch {

class Held {
 public:
  Held(const Options& options, record::Trace& trace, Account& account, Reporter& reporter)
      : options_(options), trace_(trace), account_(account), reporter_(reporter) {}

  /// The whole values of a step that later evaluations would otherwise compute again, and the
  /// choices behind its roots. `live` are the values that are still referred to.
  Values worth_holding(const passes::Extract& step, const Values& live) const;

  /// While one lives, the graph shows the spares as values that are yet to be computed.
  class WithoutSpares {
   public:
    explicit WithoutSpares(Held& held);
    WithoutSpares(const WithoutSpares&) = delete;
    WithoutSpares& operator=(const WithoutSpares&) = delete;
    ~WithoutSpares();

   private:
    Held& held_;
    bool was_hidden_;
  };

  void hold(ir::ValueId id, at::Tensor data);
  /// `is_cautious` is whether it was computed in the micro-batches of Note [Selections that last].
  void hold_spare(ir::ValueId id, at::Tensor data, bool is_cautious);
  /// Call before each evaluation's values are held.
  void begin_evaluation() { ++evaluation_; }
  /// The number of the evaluation that made a held value.
  int64_t evaluation_of(ir::ValueId id) const { return evaluations_.at(id); }
  /// Holds for good the spares that are choices behind these values. If a spare hides one that is
  /// not held, gives up all spares instead, and returns true.
  bool settle_choices(const Values& values, const passes::Extract& step);
  /// Null if it is not held.
  const run::Data* find(ir::ValueId id) const;
  /// Those that show a selection, and so may have to be made again. See Note [Selections that
  /// last].
  const Values& selections() const { return selections_; }
  /// Has a selection or a spare computed again.
  void forget(ir::ValueId id);
  void clear();

  /// The one that was made or used longest ago comes first.
  const Values& spares() const { return spares_; }
  int64_t spare_bytes() const;
  bool are_spares_cautious() const { return are_spares_cautious_; }
  void note_use_of_spares(const passes::Extract& step);
  /// Gives up the first ones, until no more than this is left. Returns whether there were any.
  bool drop_spares(int64_t left_bytes = 0);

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
  Values held_for_good() const;
  int64_t room_for_choices() const;
  void drop_spares_if(c10::function_ref<bool(ir::ValueId)> is_dropped);

  const Options& options_;
  record::Trace& trace_;
  Account& account_;
  Reporter& reporter_;
  std::unique_ptr<run::Spill> spill_;
  std::map<ir::ValueId, run::Data> data_;
  /// It may also have values that are no longer held.
  std::unordered_map<ir::ValueId, int64_t> evaluations_;
  int64_t evaluation_ = 0;
  Values selections_;
  Values spares_;
  bool are_spares_hidden_ = false;
  bool are_spares_cautious_ = true;
};

}  // namespace wholebatch
