#pragma once

// Planning one evaluation and running it, again with a smaller plan if it overruns.

#include "block/held.h"
#include "dist/peers.h"
#include "plan/planner.h"

namespace wholebatch {

class Launcher {
 public:
  Launcher(const Options& options, record::Trace& trace, Account& account, Reporter& reporter,
           Held& held, Frontend& frontend)
      : options_(options),
        trace_(trace),
        account_(account),
        reporter_(reporter),
        held_(held),
        frontend_(frontend) {}

  /// With peers, what owes anything to the batch is computed together with them.
  void set_peers(dist::Peers* peers) { peers_ = peers; }
  void set_compiler(run::Compiler* compiler) { compiler_ = compiler; }
  void set_remote(run::Remote* remote) { remote_ = remote; }

  /// Call before `limits_for`, so that what libraries keep for this step counts as spent.
  void claim_workspace(const ir::Graph& step) const;
  plan::Limits limits_for(const Values& roots, std::span<const ir::NodeId> effects) const;
  /// Whether `micro_batch` has the batch cut, whatever the budget.
  bool is_capped() const {
    return options_.micro_batch.value_or(INT64_MAX) < reporter_.split_rows();
  }
  /// Gives it a plan. Returns whether that fits, on every process that takes part.
  bool try_to_fit(Evaluation& evaluation);
  /// Throws BudgetError if it does not fit. With `rehearse`, only reports what it would take.
  /// A root that is delivered has no data.
  std::vector<at::Tensor> launch(Evaluation& evaluation, const std::string& cause, bool rehearse);

  /// Whether a run has written to memory from before the block.
  bool has_delivered() const { return has_delivered_; }

 private:
  std::shared_ptr<const plan::Plan> plan_for(const Evaluation& evaluation,
                                             plan::Refusal refusal) const;
  run::Bindings bind(const passes::Extract& step);
  std::vector<at::Tensor> execute(const Evaluation& evaluation, const run::Bindings& bindings);
  bool shrink(Evaluation& evaluation) const;

  const Options& options_;
  record::Trace& trace_;
  Account& account_;
  Reporter& reporter_;
  Held& held_;
  Frontend& frontend_;
  dist::Peers* peers_ = nullptr;
  run::Remote* remote_ = nullptr;
  run::Compiler* compiler_ = nullptr;
  bool has_delivered_ = false;
};

}  // namespace wholebatch
