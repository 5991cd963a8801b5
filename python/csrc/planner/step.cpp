#include "step.h"

#include "passes/ties.h"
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

/// `most` is the micro-batch that the user has asked for, which stays as it is.
// NOLINTNEXTLINE(misc-no-recursion): as deep as sweeps nest
plan::Plan without_remainders(plan::Plan plan, int64_t most) {
  for (plan::Sweep& sweep : plan.sweeps) {
    if (sweep.body) {
      const auto body = std::make_shared<plan::Body>(*sweep.body);
      body->plan = std::make_shared<const plan::Plan>(without_remainders(*body->plan, INT64_MAX));
      sweep.body = body;
    } else if (sweep.micro_batch != most) {
      sweep.micro_batch = without_remainder(sweep.rows, sweep.micro_batch);
    }
  }
  return plan;
}

}  // namespace

ir::ValueId value_of(const plan::Slot& slot) {
  const auto* signature = dynamic_cast<const NodeSignature*>(&slot.signature->origin());
  return signature != nullptr ? signature->first_result + slot.result : ir::kNone;
}

const ir::Rule& TrackedGraph::rule_within(ir::NodeId id, const std::vector<ir::Cut>& outer) {
  const ir::Signature* signature = graph.node(id).signature;
  for (const ir::Cut cut : outer) {
    signature = &pieces.of_call(*signature, cut);
  }
  return signature->rule;
}

Step::Step(const TrackedGraph& graph, const std::vector<ir::ValueId>& roots, Sites sites)
    : graph_(graph),
      step_(passes::extract(graph.graph, graph.tracker, roots, {})),
      sites_(std::move(sites)) {
  step_.graph.number_sources();
}

std::vector<ir::NodeId> Step::nodes() const {
  return {step_.old_nodes.begin() + step_.leaf_count, step_.old_nodes.end()};
}

std::vector<ir::Cut> Step::batch_cuts() const {
  passes::Cuts cuts(step_.graph);
  cuts.follow_marks(/*slides=*/false, /*is_batch=*/true);
  std::vector<ir::Cut> found;
  for (ir::NodeId id = step_.leaf_count; id < step_.graph.node_count(); ++id) {
    found.push_back(cuts.cut(id));
  }
  return found;
}

std::vector<ir::ValueId> Step::ties() const {
  const std::vector<bool> is_tie = passes::find_ties(step_.graph);
  std::vector<ir::ValueId> found;
  for (size_t id = 0; id < is_tie.size(); ++id) {
    if (is_tie[id]) {
      found.push_back(step_.old_values[id]);
    }
  }
  return found;
}

plan::Plan Step::plan(const plan::Limits& limits) const {
  return without_remainders(plan::make_plan(step_.graph, limits, dialect_), limits.micro_batch);
}

Explainer::Sites Step::described_sites() const {
  return [this](ir::NodeId id) { return std::apply(describe_site, sites_(step_.old_nodes[id])); };
}

Explainer Step::explain(const plan::Plan& plan) const {
  return {step_.graph, plan, described_sites()};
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
  WholeValues values;
  values.add(step_.graph, plan, described_sites(), /*is_read=*/false);
  report.whole_values = values.beside(plan.peak_bytes);
  report.recompute_ratio = plan.plain_work > 0 ? plan.work / plan.plain_work : 1;
}

BudgetError Step::does_not_fit(const Report& report, const plan::Plan& least,
                               int64_t needed) const {
  const Explainer explainer = explain(least);
  return budget_error(
      needed, report.budget_bytes, explainer.hungriest(),
      "Raise the budget, or return fewer full-batch values." + blame_whole_op(report) +
          "\n  In memory then, before XLA's changes:" + explainer.breakdown({}).to_table());
}

std::optional<std::string> Step::cost_warning(const plan::Plan& plan, const plan::Limits& limits,
                                              int64_t budget) const {
  if (!is_costly(plan, limits)) {
    return std::nullopt;
  }
  return explain(plan).cost_warning(limits, dialect_, budget, /*has_spill=*/false);
}

}  // namespace wholebatch::python
