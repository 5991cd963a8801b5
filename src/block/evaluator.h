#pragma once

#include <functional>
#include <map>
#include <optional>

#include "block/reporter.h"
#include "block/survivors.h"
#include "run/executor.h"

namespace wholebatch {

/// Plans and runs parts of the recorded graph, and holds what reads in mid-step have computed.
class Evaluator {
 public:
  using Values = std::vector<plan::ValueId>;

  Evaluator(const Options& options, record::Trace& trace, record::Storages& storages,
            Account& account, Reporter& reporter, Frontend& frontend)
      : options_(options),
        trace_(trace),
        storages_(storages),
        account_(account),
        reporter_(reporter),
        frontend_(frontend) {}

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

 private:
  /// Drops the inputs and held values that nothing can reach any more.
  void forget_unreachable(const Values& also);
  /// The whole values of a subgraph that later evaluations would otherwise compute again.
  Values worth_holding(const plan::Subgraph& subgraph);
  void spill_held(int64_t keep);

  Evaluation prepare(Values roots, std::span<const plan::NodeId> effects);
  /// Throws BudgetError if it does not fit.
  std::vector<at::Tensor> run(Evaluation& evaluation, const std::string& cause);
  run::Bindings bind(const plan::Subgraph& subgraph);
  run::Spill* spill();

  const Options& options_;
  record::Trace& trace_;
  record::Storages& storages_;
  Account& account_;
  Reporter& reporter_;
  Frontend& frontend_;
  std::unique_ptr<run::Spill> spill_;
  std::map<plan::ValueId, run::Data> held_;
};

}  // namespace wholebatch
