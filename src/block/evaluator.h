#pragma once

#include <functional>

#include "block/launcher.h"
#include "block/selections.h"
#include "dist/joint.h"
#include "dist/team.h"

namespace wholebatch {

/// Decides what each evaluation computes, besides what it was asked for.
class Evaluator final : private dist::Evaluations {
 public:
  using Evaluations::Outcome;
  using Evaluations::Values;

  Evaluator(const Options& options, record::Trace& trace, record::Storages& storages,
            Account& account, Reporter& reporter, Frontend& frontend)
      : trace_(trace),
        account_(account),
        storages_(storages),
        held_(options, trace, account, reporter),
        launcher_(options, trace, account, reporter, held_, frontend) {}

  /// With peers, what owes anything to the batch is computed together with them.
  void set_peers(dist::Peers* peers) { launcher_.set_peers(peers_ = peers); }
  void set_compiler(run::Compiler* compiler) { launcher_.set_compiler(compiler); }
  void set_team(dist::Team* team) { launcher_.set_remote(shards_ = &team->shards); }

  /// Computes `values` in mid-step. `due` gives the values that the block's exit would compute, in
  /// case they come cheaply now.
  std::vector<at::Tensor> read(const Values& values, const std::string& cause,
                               const std::function<Values()>& due);

  /// Computes the first of these sets of values that fits the budget, each into memory of its own,
  /// and lets go of everything that is held. With `rehearse`, only reports what that would take.
  /// The values that have `targets` come first in each set, and are delivered there.
  Outcome finish(std::vector<Values> choices, bool rehearse, Targets targets = {});
  bool has_delivered() const { return launcher_.has_delivered(); }

  /// Drops the nodes that reads have finished with, if they are many. That changes the ids of all
  /// values, so call it only where none is at hand.
  void release_finished();
  /// Drops the inputs and held values that nothing can reach any more. Returns for each value
  /// whether something can.
  std::vector<bool> release_unreachable(const Values& also = {});
  /// Returns whether there were any. See Note [Spares].
  bool drop_spares() { return held_.drop_spares(); }

 private:
  /// A read, with what it computes besides.
  struct Read {
    Selections::Sources sources;
    /// The checks that run along with it.
    std::vector<ir::NodeId> effects;
    /// Both are sorted.
    Values holdable;
    Values spares;
    Evaluation evaluation;
    /// See Note [Selections that last].
    bool is_cautious = false;
    bool leaves_all = false;
  };

  std::vector<at::Tensor> read_and_hold(const Values& values, const std::string& cause,
                                        const std::function<Values()>& due) override;
  std::vector<at::Tensor> read_once(const Values& values, const std::string& cause) override;
  Outcome finish_first(std::vector<Values> choices, std::span<const ir::NodeId> effects,
                       bool rehearse) override;

  /// Nothing if it has given up spares, and must be called again.
  std::optional<Read> plan_read(const Values& values, const std::function<Values()>& due,
                                bool may_leave_spares);
  /// Plans a read of `roots`, whose own values need `bare`. Returns whether that fits.
  bool try_read(Read& read, const Values& roots, const passes::Extract& bare, bool is_cautious,
                bool may_cut = true);
  bool try_with_spares(Read& read, const Values& roots, const passes::Extract& bare, Values spares,
                       bool may_cut);
  bool try_leaving_all(Read& read, const Values& roots, const passes::Extract& bare);
  void hold_results(const Read& read, size_t asked_for, const std::vector<at::Tensor>& data);
  /// What spares may take once not everything fits.
  int64_t spare_room() const;
  bool is_cheaper_without_spares(const Evaluation& evaluation);

  /// The sets of values that a read may compute, from the most to the fewest.
  std::vector<Values> choices_for(const Values& values, const passes::Extract& bare,
                                  const Values& holdable, const std::function<Values()>& due);
  /// The checks that can run along with a step, since it computes all their operands.
  std::vector<ir::NodeId> effects_within(const passes::Extract& step);
  /// It has no plan yet.
  Evaluation prepare(Values roots, std::span<const ir::NodeId> effects);
  std::vector<at::Tensor> launch(Evaluation& evaluation, const std::string& cause, bool rehearse);

  /// The values that are still referred to, by any process.
  Values live();

  record::Trace& trace_;
  const Account& account_;
  record::Storages& storages_;
  Held held_;
  Selections selections_{trace_, held_};
  Launcher launcher_;
  dist::Peers* peers_ = nullptr;
  dist::Shards* shards_ = nullptr;
  Targets targets_;
  bool has_finished_work_ = false;
  /// The most bytes that one read has left, of those that did not leave all.
  int64_t most_spare_bytes_ = 0;
};

}  // namespace wholebatch
