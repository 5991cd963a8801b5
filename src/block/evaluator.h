#pragma once

#include <functional>
#include <map>
#include <optional>

#include "block/reporter.h"
#include "block/survivors.h"
#include "run/executor.h"

namespace wholebatch {

class Peers;

/// Plans and runs parts of the recorded graph, and holds what reads in mid-step have computed.
class Evaluator {
 public:
  using Values = std::vector<ir::ValueId>;

  Evaluator(const Options& options, record::Trace& trace, record::Storages& storages,
            Account& account, Reporter& reporter, Frontend& frontend)
      : options_(options),
        trace_(trace),
        storages_(storages),
        account_(account),
        reporter_(reporter),
        frontend_(frontend) {}

  /// With peers, what owes anything to the batch is computed together with them.
  void set_peers(Peers* peers) { peers_ = peers; }

  /// Computes `values` in mid-step. `due` gives the values that the block's exit would compute, in
  /// case they come cheaply now.
  std::vector<at::Tensor> read(const Values& values, const std::string& cause,
                               const std::function<Values()>& due);

  struct Outcome {
    size_t choice = 0;
    std::vector<at::Tensor> data;
  };

  /// Computes the first of these sets of values that fits the budget, each into memory of its own,
  /// and lets go of everything that is held. With `rehearse`, only reports what that would take.
  Outcome finish(std::vector<Values> choices, bool rehearse);
  /// Says that a selection has left the graph, and so cannot be made again. See Note [Ties].
  void fix_tied_cuts() { tied_cuts_are_final_ = true; }

 private:
  std::vector<at::Tensor> read_and_hold(const Values& values, const std::string& cause,
                                        const std::function<Values()>& due);
  Outcome finish_first(std::vector<Values> choices, std::span<const ir::NodeId> effects,
                       bool rehearse);
  std::vector<at::Tensor> read_with_peers(const Values& values, const std::string& cause,
                                          const std::function<Values()>& due);
  Outcome finish_with_peers(const std::vector<Values>& choices, bool rehearse);
  bool is_spread(const Values& roots, std::span<const ir::NodeId> effects) const;

  /// The values that are still referenced, by any process.
  Values live();
  /// Drops the inputs and held values that nothing can reach any more.
  void forget_unreachable(const Values& also);
  /// Drops the held selections whose operands the subgraph computes again. False if there are none.
  bool forget_stale_ties(const plan::Subgraph& subgraph);
  /// The whole values of a subgraph that later evaluations would otherwise compute again.
  Values worth_holding(const plan::Subgraph& subgraph);
  void spill_held(int64_t keep);

  Evaluation prepare(Values roots, std::span<const ir::NodeId> effects);
  /// Whether its plan fits the budget, on every process that takes part.
  bool fits(const Evaluation& evaluation);
  /// Throws BudgetError if it does not fit.
  std::vector<at::Tensor> run(Evaluation& evaluation, const std::string& cause);
  void check_cuts(const plan::Plan& plan);
  std::vector<at::Tensor> execute(const Evaluation& evaluation, const run::Bindings& bindings);
  run::Bindings bind(const plan::Subgraph& subgraph);
  run::Spill* spill();

  const Options& options_;
  record::Trace& trace_;
  record::Storages& storages_;
  Account& account_;
  Reporter& reporter_;
  Frontend& frontend_;
  Peers* peers_ = nullptr;
  /// What the processes together were found to reference, at their last evaluation.
  Values wanted_;
  std::unique_ptr<run::Spill> spill_;
  std::map<ir::ValueId, run::Data> held_;
  /// The micro-batch for each number of rows, in the last evaluation that had ties.
  std::map<int64_t, int64_t> tied_cuts_;
  bool tied_cuts_are_final_ = false;
};

}  // namespace wholebatch
