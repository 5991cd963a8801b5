#pragma once

// Telling the user what a block did: its report, its warnings, and why a step does not fit.

#include <string>
#include <vector>

#include "block/account.h"
#include "common/explain.h"
#include "plan/plan.h"
#include "record/trace.h"
#include "wholebatch/report.h"

namespace wholebatch {

/// A subgraph with the plan that computes its roots.
struct Evaluation {
  std::vector<ir::ValueId> roots;
  plan::Subgraph subgraph;
  plan::Limits limits;
  std::shared_ptr<const plan::Plan> plan;
};

class Reporter {
 public:
  Reporter(const Options& options, const record::Trace& trace, Account& account, Frontend& frontend)
      : options_(options), trace_(trace), account_(account), frontend_(frontend) {}

  void note_split(int64_t rows);
  void note_counter_draw() { ++report_.counter_draws; }
  void note_spill(int64_t bytes) { report_.spilled_bytes += bytes; }
  /// These two throw in a strict block.
  void note_whole_op(const record::Site& site);
  void note_whole_ops(const plan::Subgraph& subgraph);
  /// `read` names what needed values in mid-step, and is empty at exit. `spent` is from before the
  /// run.
  void note_evaluation(const Evaluation& evaluation, const std::string& read, int64_t spent);

  BudgetError does_not_fit(const Evaluation& evaluation) const;

  /// Warnings can throw, so they come before anything is applied.
  void warn();
  Report finish(int64_t graph_bytes);

 private:
  Explainer explain(const Evaluation& evaluation) const;
  void warn_if_costly(const Evaluation& evaluation);

  const Options& options_;
  const record::Trace& trace_;
  Account& account_;
  Frontend& frontend_;
  Report report_;
  /// The most rows that were split, or -1.
  int64_t rows_ = -1;
  double work_ = 0;
  double plain_work_ = 0;
  /// By node: whether it is in `plain_work_`, and whether it is in the whole ops.
  std::vector<bool> counted_;
  std::vector<bool> reported_;
};

}  // namespace wholebatch
