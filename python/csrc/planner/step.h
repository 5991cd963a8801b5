#pragma once

// A step whose operators Python describes and carries out. The planner decides the rest.

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/explain.h"
#include "common/limits.h"
#include "plan/plan.h"

namespace wholebatch::python {

/// The signature of one node, so that a slot of a plan leads back to its value.
struct NodeSignature : ir::Signature {
  ir::ValueId first_result = 0;
};

/// The graph's value that a slot holds. For a term of a total, it is the sum that the term is for.
ir::ValueId value_of(const plan::Slot& slot);

/// What some roots need of a graph, and the plans for it.
class Step {
 public:
  /// Gives a node's name and the user's line.
  using Sites = std::function<std::pair<std::string, std::string>(ir::NodeId)>;

  Step(const ir::Graph& graph, std::vector<ir::ValueId> roots, Sites sites)
      : roots_(std::move(roots)), subgraph_(graph, roots_), sites_(std::move(sites)) {}

  const plan::Subgraph& subgraph() const { return subgraph_; }
  plan::Plan plan(const plan::Limits& limits) const;

  /// A report that has only its whole ops. Throws if there is one and `strict`.
  Report start_report(bool strict) const;
  void finish_report(Report& report, const plan::Plan& plan) const;

  /// `least` is the plan that needs the least, and `needed` what that is.
  BudgetError does_not_fit(const Report& report, const plan::Plan& least, int64_t needed) const;
  std::optional<std::string> cost_warning(const plan::Plan& plan, const plan::Limits& limits,
                                          int64_t budget) const;

 private:
  Explainer explain(const plan::Plan& plan) const;

  std::vector<ir::ValueId> roots_;
  plan::Subgraph subgraph_;
  Sites sites_;
};

}  // namespace wholebatch::python
