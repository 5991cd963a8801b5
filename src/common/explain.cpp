#include "common/explain.h"

#include <algorithm>
#include <cmath>
#include <numeric>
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

/// By an example, such as "dimension 1 of [1, 8192, 256]".
std::string name_axis(const plan::Program& program, plan::AxisId id, plan::OpId barrier) {
  const plan::Axis& axis = program.axes[id];
  const auto name = [&](plan::SlotId slot, ir::Layout layout) {
    return "dimension " + std::to_string(layout.dim) + " of " +
           ir::to_string(program.slots[slot].type().geometry.sizes);
  };
  if (axis.example != ir::kNone) {
    return name(axis.example, program.slots[axis.example].split);
  }
  const plan::Op& op = program.ops[barrier];
  for (size_t index = 0; const plan::SlotId operand : program.operands[barrier]) {
    if (const ir::Layout layout = op.signature->rule.operand_layout(index++, op.cut);
        layout && operand != ir::kNone) {
      return name(operand, layout);
    }
  }
  return "an axis of " + op.signature->name;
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

std::string Explainer::describe(const plan::Program& program, plan::OpId barrier) const {
  const plan::Op& op = program.ops[barrier];
  if (op.kind == plan::Op::Kind::Compute) {
    return sites_(op.sources[0]);
  }
  for (const plan::OpId reader : program.readers[op.first_result]) {
    if (program.ops[reader].kind == plan::Op::Kind::Compute) {
      return "gathering for " + sites_(program.ops[reader].sources[0]);
    }
  }
  return "a value that is kept or read";
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as sweeps nest
void Explainer::add_sweeps(Report& report, const plan::Plan& plan, const std::string& prefix,
                           int64_t depth) const {
  for (size_t index = 0; const plan::Sweep& sweep : plan.sweeps) {
    const plan::Group& barriers = plan.schedule->sweeps[index++];
    const bool is_batch = plan.program->axes[sweep.axis].is_batch &&
                          (batches_.empty() || batches_.contains(sweep.rows));
    report.sweeps.push_back(
        {sweep.rows, sweep.micro_batch, prefix + describe(*plan.program, barriers.back()),
         is_batch ? "batch" : name_axis(*plan.program, sweep.axis, barriers[0]), depth});
    if (sweep.body) {
      add_sweeps(report, *sweep.body->plan, prefix, depth + 1);
    }
  }
}

void Explainer::add_to(Report& report, Spent spent, const std::string& reader) const {
  const int64_t before = spent.bytes();
  if (before + plan_.peak_bytes > report.predicted_bytes) {
    report.predicted_bytes = before + plan_.peak_bytes;
    report.breakdown = breakdown(spent);
  }
  report.unsplit_bytes = std::max(report.unsplit_bytes, before + plan_.unsplit_bytes);
  report.spilled_bytes += plan_.spilled_bytes;

  for (const plan::Phase& phase : plan_.phases) {
    report.phases.push_back(
        {phase.cost, before + phase.held_bytes, before + phase.peak_bytes, phase.is_sweep});
  }

  add_sweeps(report, plan_, reader.empty() ? "" : reader + ", for ", 0);
  const int64_t rows =
      std::min(plan_.batch_rows, batches_.empty() ? INT64_MAX : *batches_.rbegin());
  if (plan_.sweeps.empty() && rows > 0) {
    report.sweeps.push_back({rows, rows, reader.empty() ? "the batch fits" : reader});
  }
}

std::string Explainer::hungriest() const {
  const plan::Census& census = plan_.census;
  if (census.source == ir::kNone) {
    return "the step's results";
  }
  const std::string rows =
      census.micro_batch == 1 ? "a single row" : std::to_string(census.micro_batch) + " rows";
  return sites_(census.source) + " on " + (census.micro_batch > 0 ? rows : "whole tensors");
}

Breakdown Explainer::breakdown(Spent spent) const {
  using Use = plan::Census::Use;
  const auto of = [&](Use use) { return plan_.census.bytes.at(static_cast<size_t>(use)); };
  Breakdown breakdown{.gradient_bytes = of(Use::Result),
                      .accumulator_bytes = of(Use::Accumulator),
                      .activation_bytes = of(Use::Activation),
                      .weight_copy_bytes = of(Use::WeightCopy),
                      .workspace_bytes = plan_.peak_bytes - std::reduce(plan_.census.bytes.begin(),
                                                                        plan_.census.bytes.end()),
                      .graph_bytes = spent.graph_bytes,
                      .earlier_bytes = std::max<int64_t>(0, spent.other_bytes)};
  for (const plan::Census::Tensor& tensor : plan_.census.largest) {
    breakdown.largest.push_back(
        {tensor.bytes, tensor.sizes,
         tensor.source != ir::kNone ? sites_(tensor.source) : "an earlier read"});
  }
  return breakdown;
}

std::string Explainer::cost_warning(const plan::Limits& planned, const passes::Dialect& dialect,
                                    int64_t budget, bool has_spill) const {
  const auto mends = [&](const plan::Limits& limits) {
    const plan::Plan plan = plan::make_plan(graph_, limits, dialect, plan::Refusal::Quick);
    return plan.fits && !is_costly(plan, limits);
  };
  // With twice the unsplit peak, nothing has to be recomputed.
  plan::Limits limits = planned;
  int64_t too_few = std::max<int64_t>(1, planned.bytes);
  int64_t enough = 2 * std::max(plan_.unsplit_bytes, planned.bytes);
  while (enough > 2 * too_few) {
    limits.bytes =
        std::llround(std::sqrt(static_cast<double>(too_few) * static_cast<double>(enough)));
    (mends(limits) ? enough : too_few) = limits.bytes;
  }
  std::string remedy = "A budget of " + format_bytes(enough + enough / 64 + budget - planned.bytes);
  limits = planned;
  if (has_spill && !std::exchange(limits.may_spill, true) && mends(limits)) {
    remedy += ", or spill= with a folder on a fast disk,";
  }
  return "wholebatch: under a budget of " + format_bytes(budget) + " this step costs about " +
         std::to_string(std::lround(cost_ratio(plan_, planned))) + " times the plain one. " +
         remedy + " would bring that under three times.";
}

}  // namespace wholebatch
