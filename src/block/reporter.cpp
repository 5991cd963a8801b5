#include "block/reporter.h"

#include <cmath>
#include <mutex>
#include <set>

#include "plan/cost.h"
#include "plan/planner.h"

namespace wholebatch {
namespace {

constexpr double kCostlyRatio = 3;

/// The plan's cost over the plain step's. The calls that micro-batches add count only where they
/// take noticeable time and the budget is what forces them.
double cost_ratio(const plan::Plan& plan, const plan::Limits& limits) {
  const bool calls_count = plan.cost > 1 && limits.micro_batch == INT64_MAX;
  return plan.plain_work > 0 ? (calls_count ? plan.cost : plan.work) / plan.plain_work : 1;
}

bool is_first_time(std::string key) {
  static std::mutex mutex;
  static std::set<std::string> seen;
  const std::scoped_lock lock(mutex);
  return seen.insert(std::move(key)).second;
}

std::string to_string(const record::Site& site) {
  return site.where.empty() ? site.name : site.name + " at " + site.where;
}

}  // namespace

void Reporter::note_split(int64_t rows) { rows_ = std::max(rows_, rows); }

void Reporter::note_whole_op(const record::Site& site) {
  if (options_.strict) {
    throw std::runtime_error(
        "wholebatch: " + to_string(site) +
        " has no rule that splits it along this batch, and strict=True refuses to run it "
        "on the whole batch. Pass strict=False: the result is still exact.");
  }
  const auto same = [&](const WholeOp& op) {
    return op.name == site.name && op.where == site.where;
  };
  if (const auto found = std::ranges::find_if(report_.whole_ops, same);
      found != report_.whole_ops.end()) {
    ++found->count;
  } else {
    report_.whole_ops.push_back({site.name, site.where});
  }
}

void Reporter::note_whole_ops(const plan::Subgraph& subgraph) {
  reported_.resize(trace_.graph().node_count());
  for (const plan::NodeId id : subgraph.nodes()) {
    if (trace_.graph().node(id).lacks_rule && !reported_[id]) {
      note_whole_op(trace_.site(id));
      reported_[id] = true;
    }
  }
}

std::string Reporter::describe(const Evaluation& evaluation, plan::OpId id) const {
  const plan::Program& program = *evaluation.plan->program;
  const auto site = [&](const plan::Op& op) {
    return to_string(trace_.site(evaluation.subgraph.nodes()[op.source]));
  };
  const plan::Op& op = program.ops[id];
  if (op.kind == plan::Op::Kind::Compute) {
    return site(op);
  }
  if (op.kind != plan::Op::Kind::Gather) {
    return "a sum over the batch";
  }
  const auto user =
      std::ranges::find_if(program.ops.begin() + id, program.ops.end(), [&](const plan::Op& other) {
        return other.signature != nullptr &&
               std::ranges::find(other.operands, op.first_result) != other.operands.end();
      });
  return user == program.ops.end() ? "a value that is kept or read"
                                   : "gathering for " + site(*user);
}

void Reporter::note_evaluation(const Evaluation& evaluation, const std::string& read,
                               int64_t spent) {
  const plan::Plan& plan = *evaluation.plan;
  const auto& nodes = evaluation.subgraph.nodes();
  report_.predicted_bytes = std::max(report_.predicted_bytes, spent + plan.peak_bytes);
  report_.unsplit_bytes = std::max(report_.unsplit_bytes, spent + plan.unsplit_bytes);
  report_.spilled_bytes += plan.spilled_bytes;

  for (const plan::Phase& phase : plan.phases) {
    report_.phases.push_back(
        {phase.cost, spent + phase.held_bytes, spent + phase.peak_bytes, phase.is_sweep});
  }

  work_ += plan.work;
  counted_.resize(trace_.graph().node_count());
  const std::vector<plan::OpCost> costs = plan::op_costs(*plan.program);
  for (size_t id = 0; id < costs.size(); ++id) {
    const plan::Op& op = plan.program->ops[id];
    if (op.kind == plan::Op::Kind::Compute && !counted_[nodes[op.source]]) {
      counted_[nodes[op.source]] = true;
      plain_work_ += costs[id].work;
    }
  }

  const std::string reader = read.empty() ? "" : to_string({"read by " + read, frontend_.where()});
  for (const plan::Sweep& sweep : plan.sweeps) {
    const std::string barrier = describe(evaluation, sweep.cause);
    report_.sweeps.push_back({sweep.rows, sweep.micro_batch,
                              read.empty() ? barrier : c10::str(reader, ", for ", barrier)});
  }
  if (const int64_t rows = evaluation.subgraph.most_rows(); plan.sweeps.empty() && rows > 0) {
    report_.sweeps.push_back({rows, rows, read.empty() ? "the batch fits" : reader});
  }
  warn_if_costly(evaluation);
}

void Reporter::warn_if_costly(const Evaluation& evaluation) {
  const double ratio = cost_ratio(*evaluation.plan, evaluation.limits);
  if (ratio <= kCostlyRatio ||
      !is_first_time(frontend_.where() + std::to_string(account_.budget()))) {
    return;
  }
  const auto mends = [&](const plan::Limits& limits) {
    return cost_ratio(plan::make_plan(evaluation.subgraph, evaluation.roots, limits), limits) <=
           kCostlyRatio;
  };
  plan::Limits limits = evaluation.limits;
  const int64_t spent = account_.budget() - limits.bytes;
  constexpr int kMostTries = 24;
  for (int tries = 0; tries < kMostTries && (tries == 0 || !mends(limits)); ++tries) {
    limits.bytes *= 2;
  }
  std::string remedy = "A budget of " + format_bytes(limits.bytes + limits.bytes / 64 + spent);
  limits = evaluation.limits;
  if (!std::exchange(limits.may_spill, true) && mends(limits)) {
    remedy += ", or spill= with a folder on a fast disk,";
  }
  frontend_.warn("wholebatch: under a budget of " + format_bytes(account_.budget()) +
                 " this step costs about " + std::to_string(std::lround(ratio)) +
                 " times the plain one. " + remedy + " would bring that under three times.");
}

BudgetError Reporter::does_not_fit(const Evaluation& evaluation) const {
  const plan::Plan& plan = *evaluation.plan;
  if (plan.hungriest == plan::kNone) {
    return account_.error(account_.spent(), "the recorded step", "Raise the budget.");
  }
  const plan::Op& op = plan.program->ops[plan.hungriest];
  const std::string what = describe(evaluation, plan.hungriest) +
                           (op.cut ? " on a single row" : " on whole tensors") +
                           ", with the gradients and other whole values that exist by then";
  std::string advice = options_.spill ? "Raise the budget" : "Raise the budget, pass spill=";
  advice += ", or keep and read fewer full-batch values.";
  if (!report_.whole_ops.empty()) {
    const WholeOp& whole = report_.whole_ops.front();
    advice +=
        " " + to_string({whole.name, whole.where}) + " takes the whole batch for want of a rule.";
  }
  // The plan leaves out small temporaries, and a user who passes this number should succeed.
  constexpr int64_t kTemporaries = 4096;
  const int64_t margin = plan.least_bytes / 32 + kTemporaries;
  return account_.error(account_.spent() + plan.least_bytes + margin, what, advice);
}

void Reporter::warn() {
  if (rows_ < 0) {
    frontend_.warn(
        "wholebatch: this block split nothing. Pass the batch through wholebatch.split inside it.");
  }
  if (const auto doubt = account_.doubt(); doubt && !options_.rehearsal) {
    frontend_.warn(*doubt);
  }
}

Report Reporter::finish(int64_t graph_bytes) {
  Report report = report_;
  report.device = account_.device().str();
  report.is_estimate = options_.rehearsal;
  report.budget_bytes = account_.budget();
  report.peak_bytes = account_.peak();
  report.graph_bytes = graph_bytes;
  report.recompute_ratio = plain_work_ > 0 ? work_ / plain_work_ : 1;
  if (report.sweeps.empty() && rows_ >= 0) {
    report.sweeps.push_back(
        {rows_, std::min(rows_, options_.micro_batch.value_or(rows_)), "nothing needs splitting"});
  }
  return report;
}

}  // namespace wholebatch
