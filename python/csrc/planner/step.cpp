#include "step.h"

#include "plan/planner.h"

namespace wholebatch::python {
namespace {

/// A remainder is compiled on its own, so a divisor of the rows is worth a third of the size.
int64_t without_remainder(int64_t rows, int64_t micro_batch) {
  for (int64_t size = micro_batch; 3 * size >= 2 * micro_batch; --size) {
    if (rows % size == 0) {
      return size;
    }
  }
  return micro_batch;
}

}  // namespace

ir::ValueId value_of(const plan::Slot& slot) {
  return dynamic_cast<const NodeSignature&>(slot.signature->origin()).first_result + slot.result;
}

Step::Step(const TrackedGraph& graph, const std::vector<ir::ValueId>& roots, Sites sites)
    : graph_(graph),
      step_(passes::extract(graph.graph, graph.tracker, roots, {})),
      sites_(std::move(sites)) {
  step_.graph.number_sources();
}

std::vector<std::pair<ir::NodeId, ir::Cut>> Step::cuts() const {
  passes::Cuts cuts(step_.graph);
  cuts.follow_marks(/*slides=*/false, /*is_batch=*/true);
  cuts.gather_early(/*computing=*/false);
  std::vector<std::pair<ir::NodeId, ir::Cut>> found;
  for (ir::NodeId id = step_.leaf_count; id < step_.graph.node_count(); ++id) {
    found.emplace_back(step_.old_nodes[id], cuts.cut(id));
  }
  return found;
}

plan::Plan Step::plan(const plan::Limits& limits) const {
  plan::Plan plan = plan::make_plan(step_.graph, limits, dialect_);
  for (plan::Sweep& sweep : plan.sweeps) {
    if (sweep.micro_batch != limits.micro_batch) {
      sweep.micro_batch = without_remainder(sweep.rows, sweep.micro_batch);
    }
  }
  return plan;
}

Explainer Step::explain(const plan::Plan& plan) const {
  return {step_.graph, plan,
          [this](ir::NodeId id) { return std::apply(describe_site, sites_(step_.old_nodes[id])); }};
}

Report Step::start_report(bool strict) const {
  Report report;
  for (const ir::NodeId id : step_.old_nodes) {
    if (graph_.tracker.choice(id).lacks_rule) {
      const auto [name, where] = sites_(id);
      add_whole_op(report, name, where, strict);
    }
  }
  return report;
}

void Step::finish_report(Report& report, const plan::Plan& plan) const {
  explain(plan).add_to(report, {}, "");
  report.recompute_ratio = plan.plain_work > 0 ? plan.work / plan.plain_work : 1;
}

BudgetError Step::does_not_fit(const Report& report, const plan::Plan& least,
                               int64_t needed) const {
  return budget_error(
      needed, report.budget_bytes, explain(least).hungriest(),
      "Raise the budget, or return fewer full-batch values." + blame_whole_op(report));
}

std::optional<std::string> Step::cost_warning(const plan::Plan& plan, const plan::Limits& limits,
                                              int64_t budget) const {
  if (!is_costly(plan, limits)) {
    return std::nullopt;
  }
  return explain(plan).cost_warning(limits, dialect_, budget, /*has_spill=*/false);
}

}  // namespace wholebatch::python
