#include "block/reporter.h"

#include <mutex>
#include <set>

#include "plan/cost.h"

namespace wholebatch {
namespace {

bool is_first_time(std::string key) {
  static std::mutex mutex;
  static std::set<std::string> seen;
  const std::scoped_lock lock(mutex);
  return seen.insert(std::move(key)).second;
}

std::string to_string(const record::Site& site) { return describe_site(site.name, site.where); }

}  // namespace

void Reporter::note_made_at_once(const std::string& name, const at::Tensor& result) {
  const int64_t bytes = result.numel() * result.element_size();
  if (bytes >= WholeValues::kLeastBytes && result.device() == account_.device()) {
    whole_values_.add({bytes, result.sizes().vec(), to_string({name, frontend_.where()}),
                       "its operator has to run at once"});
  }
}

void Reporter::note_whole_op(const record::Site& site) {
  add_whole_op(report_, site.name, site.where, options_.strict);
}

void Reporter::note_whole_ops(const Evaluation& evaluation) {
  const passes::Extract& step = evaluation.step;
  // The plan may have found another axis, or one that slides.
  std::vector<bool> is_cut(step.graph.node_count());
  for (const plan::Op& op : evaluation.plan->program->ops) {
    if (op.cut && op.kind == plan::Op::Kind::Compute) {
      is_cut[op.sources[0]] = true;
    }
  }
  for (const ir::NodeId id : step.graph.nodes()) {
    const ir::NodeId old = step.old_nodes[id];
    if (step.graph.node(id).kind != ir::Node::Kind::Call || !trace_.choice(old).lacks_rule ||
        is_cut[id] || trace_.was_evaluated(old)) {
      continue;
    }
    // A view can lose an axis that a lookup has made, and that nobody has asked to have cut.
    if (!step.graph.node(id).is_view() ||
        batches_.contains(trace_.batch(trace_.graph().operands(old)[0]).rows)) {
      note_whole_op(trace_.site(old));
    }
  }
}

Explainer::Sites Reporter::sites_of(const Evaluation& evaluation) const {
  return [this, &evaluation](ir::NodeId id) {
    return to_string(trace_.site(evaluation.step.old_nodes[id]));
  };
}

Explainer Reporter::explain(const Evaluation& evaluation) const {
  return {evaluation.step.graph, *evaluation.plan, sites_of(evaluation), batches_};
}

/// Older tensors that the block has freed give a plan no room, so they do not lower its figures.
Spent Reporter::spent_of(int64_t bytes) const {
  return {account_.overhead(), std::max<int64_t>(bytes, 0) - account_.overhead()};
}

void Reporter::note_evaluation(const Evaluation& evaluation, const std::string& read,
                               int64_t spent) {
  const plan::Plan& plan = *evaluation.plan;
  const passes::Extract& step = evaluation.step;
  work_ += plan.work;
  const std::vector<plan::OpCost> costs = plan::op_costs(*plan.program);
  for (const plan::OpId id : plan.program->op_ids()) {
    const plan::Op& op = plan.program->ops[id];
    if ((op.kind == plan::Op::Kind::Compute || op.kind == plan::Op::Kind::Local) &&
        !trace_.was_evaluated(step.old_nodes[op.sources[0]])) {
      plain_work_ += costs[id].work;
    }
  }
  for (const ir::NodeId id : step.graph.nodes()) {
    if (step.graph.node(id).kind == ir::Node::Kind::Call) {
      trace_.set_evaluated(step.old_nodes[id]);
    }
  }

  const std::string cause = read.empty() ? "" : to_string({"read by " + read, frontend_.where()});
  const int64_t first_sweep = std::ssize(report_.sweeps);
  const int64_t first_phase = std::ssize(report_.phases);
  explain(evaluation).add_to(report_, spent_of(spent), cause);
  whole_values_.add(step.graph, plan, sites_of(evaluation), /*is_read=*/!read.empty());
  if (!read.empty() && std::ssize(report_.sweeps) > first_sweep) {
    reads_.push_back({cause,
                      plan.work,
                      !plan.sweeps.empty(),
                      {first_sweep, std::ssize(report_.sweeps)},
                      {first_phase, std::ssize(report_.phases)}});
  }
  most_work_ = std::max(most_work_, plan.work);
  warn_if_costly(evaluation);
}

// The first row of the first such read stands for them all.
void Reporter::join_trivial_reads(Report& report) const {
  constexpr double kTrivialShare = 0.01;
  std::vector<const Read*> trivial;
  for (const Read& read : reads_) {
    if (!read.is_split || read.work < kTrivialShare * most_work_) {
      trivial.push_back(&read);
    }
  }
  if (trivial.size() < 2) {
    return;
  }
  std::vector<bool> is_joined(report.sweeps.size());
  for (const Read* read : trivial) {
    std::fill_n(is_joined.begin() + read->sweeps.begin, read->sweeps.size(), true);
    if (read != trivial[0]) {
      std::for_each_n(report.phases.begin() + read->phases.begin, read->phases.size(),
                      [](Phase& phase) { phase.is_sweep = false; });
    }
  }
  const int64_t first = trivial[0]->sweeps.begin;
  is_joined[first] = false;
  report.sweeps[first].cause = trivial[0]->cause + ", and " + std::to_string(trivial.size() - 1) +
                               (trivial.size() == 2 ? " more small read" : " more small reads");
  for (size_t index = 0; SweepReport& sweep : std::exchange(report.sweeps, {})) {
    if (!is_joined[index++]) {
      report.sweeps.push_back(std::move(sweep));
    }
  }
}

void Reporter::warn_if_costly(const Evaluation& evaluation) {
  if (is_costly(*evaluation.plan, evaluation.limits) &&
      is_first_time(frontend_.where() + std::to_string(account_.budget()))) {
    frontend_.warn(explain(evaluation)
                       .cost_warning(evaluation.limits, trace_.dialect(evaluation.step),
                                     account_.budget(),
                                     /*has_spill=*/true));
  }
}

BudgetError Reporter::does_not_fit(const Evaluation& evaluation) const {
  const plan::Plan& plan = *evaluation.plan;
  if (plan.peak_step == ir::kNone) {
    return account_.error(account_.spent(), "the recorded step", "Raise the budget.");
  }
  std::string advice = options_.spill ? "Raise the budget" : "Raise the budget, pass spill=";
  advice += ", or keep and read fewer full-batch values." + blame_whole_op(report_);
  advice +=
      "\n  In memory then:" + explain(evaluation).breakdown(spent_of(account_.spent())).to_table();
  // The plan leaves out small temporaries, and a user who passes this number should succeed.
  constexpr int64_t kTemporaries = 4096;
  const int64_t margin = plan.least_bytes / 32 + kTemporaries;
  return account_.error(spent_of(account_.spent()).bytes() + plan.least_bytes + margin,
                        explain(evaluation).hungriest(), advice);
}

void Reporter::warn_if_idle() {
  constexpr double kRounding = 1.001;
  if (batches_.empty() && report_.sweeps.empty() && work_ <= kRounding * plain_work_ &&
      report_.spilled_bytes == 0) {
    frontend_.warn(
        "wholebatch: this block split nothing. Pass the batch through wholebatch.split inside it.");
  }
}

void Reporter::warn() {
  if (const auto doubt = account_.doubt(); doubt && !options_.rehearsal) {
    frontend_.warn(*doubt);
  }
}

Report Reporter::finish(int64_t graph_bytes) {
  Report report = report_;
  join_trivial_reads(report);
  report.device = account_.device().str();
  report.is_estimate = options_.rehearsal;
  report.budget_bytes = account_.budget();
  report.peak_bytes = account_.peak();
  report.graph_bytes = graph_bytes;
  report.recompute_ratio = plain_work_ > 0 ? work_ / plain_work_ : 1;
  report.whole_values = whole_values_.beside(std::max(report.peak_bytes, report.predicted_bytes));
  if (const int64_t rows = split_rows(); report.sweeps.empty() && !batches_.empty()) {
    report.sweeps.push_back(
        {rows, std::min(rows, options_.micro_batch.value_or(rows)), "nothing needs splitting"});
  }
  return report;
}

}  // namespace wholebatch
