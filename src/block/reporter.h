#pragma once

// Telling the user what a block did: its report, its warnings, and why a step does not fit.

#include <set>
#include <string>
#include <vector>

#include "block/account.h"
#include "block/evaluation.h"
#include "common/whole_values.h"
#include "record/trace.h"
#include "wholebatch/report.h"

namespace wholebatch {

class Reporter {
 public:
  Reporter(const Options& options, record::Trace& trace, Account& account, Frontend& frontend)
      : options_(options), trace_(trace), account_(account), frontend_(frontend) {}

  void note_split(int64_t rows) { batches_.insert(rows); }
  /// The most rows that were split, or zero.
  int64_t split_rows() const { return batches_.empty() ? 0 : *batches_.rbegin(); }
  void note_made_at_once(const std::string& name, const at::Tensor& result);
  void note_counter_draw() { ++report_.counter_draws; }
  void note_spill(int64_t bytes) { report_.spilled_bytes += bytes; }
  /// These two throw in a strict block.
  void note_whole_op(const record::Site& site);
  void note_whole_ops(const Evaluation& evaluation);
  /// `read` names what needed values in mid-step, and is empty at exit. `spent` is from before the
  /// run.
  void note_evaluation(const Evaluation& evaluation, const std::string& read, int64_t spent);

  BudgetError does_not_fit(const Evaluation& evaluation) const;

  /// Warnings can throw, so they come before anything is applied.
  void warn();
  /// Once the last evaluation is noted: if no batch was marked, and the planner saved nothing.
  void warn_if_idle();
  Report finish(int64_t graph_bytes);

 private:
  /// An evaluation in mid-step, and where its sweeps and phases lie in the report.
  struct Read {
    std::string cause;
    double work = 0;
    bool is_split = false;
    ir::Span sweeps;
    ir::Span phases;
  };

  void join_trivial_reads(Report& report) const;
  Explainer::Sites sites_of(const Evaluation& evaluation) const;
  Explainer explain(const Evaluation& evaluation) const;
  Spent spent_of(int64_t bytes) const;
  void warn_if_costly(const Evaluation& evaluation);

  const Options& options_;
  record::Trace& trace_;
  Account& account_;
  Frontend& frontend_;
  Report report_;
  /// The lengths that were split.
  std::set<int64_t> batches_;
  WholeValues whole_values_;
  std::vector<Read> reads_;
  /// Of the largest evaluation, and of all.
  double most_work_ = 0;
  double work_ = 0;
  double plain_work_ = 0;
};

}  // namespace wholebatch
