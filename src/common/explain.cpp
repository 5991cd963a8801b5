#include "common/explain.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "plan/planner.h"
#include "wholebatch/options.h"

namespace wholebatch {
namespace {

constexpr double kCostlyRatio = 3;

/// The plan's cost over the plain step's. The calls that micro-batches add count only where they
/// take noticeable time and the budget is what forces them.
double cost_ratio(const plan::Plan& plan, const plan::Limits& limits) {
  const bool calls_count = plan.cost > 1 && limits.micro_batch == INT64_MAX;
  return plan.plain_work > 0 ? (calls_count ? plan.cost : plan.work) / plan.plain_work : 1;
}

}  // namespace

std::string describe_site(const std::string& name, const std::string& where) {
  return where.empty() ? name : name + " at " + where;
}

void add_whole_op(Report& report, const std::string& name, const std::string& where, bool strict) {
  if (strict) {
    throw std::runtime_error(
        "wholebatch: " + describe_site(name, where) +
        " has no rule that splits it along this batch, and strict=True refuses to run it "
        "on the whole batch. Pass strict=False: the result is still exact.");
  }
  const auto same = [&](const WholeOp& op) { return op.name == name && op.where == where; };
  if (const auto found = std::ranges::find_if(report.whole_ops, same);
      found != report.whole_ops.end()) {
    ++found->count;
  } else {
    report.whole_ops.push_back({name, where});
  }
}

std::string blame_whole_op(const Report& report) {
  if (report.whole_ops.empty()) {
    return "";
  }
  const WholeOp& whole = report.whole_ops.front();
  return " " + describe_site(whole.name, whole.where) +
         " takes the whole batch for want of a rule.";
}

bool is_costly(const plan::Plan& plan, const plan::Limits& limits) {
  return cost_ratio(plan, limits) > kCostlyRatio;
}

std::string Explainer::describe(plan::OpId id) const {
  const plan::Program& program = *plan_.program;
  const auto site = [&](const plan::Op& op) { return sites_(subgraph_.nodes()[op.source]); };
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

void Explainer::add_to(Report& report, int64_t spent, const std::string& reader) const {
  report.predicted_bytes = std::max(report.predicted_bytes, spent + plan_.peak_bytes);
  report.unsplit_bytes = std::max(report.unsplit_bytes, spent + plan_.unsplit_bytes);
  report.spilled_bytes += plan_.spilled_bytes;

  for (const plan::Phase& phase : plan_.phases) {
    report.phases.push_back(
        {phase.cost, spent + phase.held_bytes, spent + phase.peak_bytes, phase.is_sweep});
  }

  const std::string prefix = reader.empty() ? "" : reader + ", for ";
  for (const plan::Sweep& sweep : plan_.sweeps) {
    const std::string barrier = describe(sweep.cause);
    report.sweeps.push_back({sweep.rows, sweep.micro_batch, prefix + barrier});
  }
  if (const int64_t rows = subgraph_.most_rows(); plan_.sweeps.empty() && rows > 0) {
    report.sweeps.push_back({rows, rows, reader.empty() ? "the batch fits" : reader});
  }
}

std::string Explainer::hungriest() const {
  if (plan_.hungriest == ir::kNone) {
    return "the recorded step";
  }
  return describe(plan_.hungriest) +
         (plan_.program->ops[plan_.hungriest].cut ? " on a single row" : " on whole tensors") +
         ", with the gradients and other whole values that exist by then";
}

std::string Explainer::cost_warning(std::span<const ir::ValueId> roots,
                                    const plan::Limits& planned, int64_t budget,
                                    bool has_spill) const {
  const auto mends = [&](const plan::Limits& limits) {
    return !is_costly(plan::make_plan(subgraph_, roots, limits), limits);
  };
  plan::Limits limits = planned;
  const int64_t spent = budget - limits.bytes;
  constexpr int kMostTries = 24;
  for (int tries = 0; tries < kMostTries && (tries == 0 || !mends(limits)); ++tries) {
    limits.bytes *= 2;
  }
  std::string remedy = "A budget of " + format_bytes(limits.bytes + limits.bytes / 64 + spent);
  limits = planned;
  if (has_spill && !std::exchange(limits.may_spill, true) && mends(limits)) {
    remedy += ", or spill= with a folder on a fast disk,";
  }
  return "wholebatch: under a budget of " + format_bytes(budget) + " this step costs about " +
         std::to_string(std::lround(cost_ratio(plan_, planned))) + " times the plain one. " +
         remedy + " would bring that under three times.";
}

}  // namespace wholebatch
