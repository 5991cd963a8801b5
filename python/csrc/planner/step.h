#pragma once

// A step whose operators Python describes and carries out. The planner decides the rest.

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/limits.h"
#include "common/whole_values.h"
#include "passes/extract.h"
#include "passes/pieces.h"
#include "plan/plan.h"

namespace wholebatch::python {

/// The signature of one node, so that a slot of a plan leads back to its value.
struct NodeSignature : ir::Signature {
  ir::ValueId first_result = 0;
};

/// The graph's value that a slot holds. For a term of a total, it is the sum that the term is for.
/// kNone for a leaf of a nested sweep's body.
ir::ValueId value_of(const plan::Slot& slot);

/// A graph in which the batch is followed as it grows.
struct TrackedGraph {
  TrackedGraph() = default;
  TrackedGraph(const TrackedGraph&) = delete;
  TrackedGraph& operator=(const TrackedGraph&) = delete;
  ~TrackedGraph() = default;

  /// A node's rule for one row along each of these cuts. See Note [Nesting].
  const ir::Rule& rule_within(ir::NodeId id, const std::vector<ir::Cut>& outer);

  ir::Graph graph;
  passes::Tracker tracker{graph, graph.marks()};
  passes::Pieces pieces;
};

/// What some roots need of a graph, and the plans for it.
class Step {
 public:
  /// Gives a node's name and the user's line.
  using Sites = std::function<std::pair<std::string, std::string>(ir::NodeId)>;

  Step(const TrackedGraph& graph, const std::vector<ir::ValueId>& roots, Sites sites);

  std::vector<ir::NodeId> nodes() const;
  /// For each of those, its cut along the batch. That is for the body of a loop, which has no plan.
  std::vector<ir::Cut> batch_cuts() const;
  /// See Note [Ties].
  std::vector<ir::ValueId> ties() const;
  plan::Plan plan(const plan::Limits& limits) const;

  /// A report that has only its whole ops. Throws if there is one and `strict`.
  Report start_report(bool strict) const;
  void finish_report(Report& report, const plan::Plan& plan) const;

  /// `least` is the plan that needs the least, and `needed` what that is.
  BudgetError does_not_fit(const Report& report, const plan::Plan& least, int64_t needed) const;
  std::optional<std::string> cost_warning(const plan::Plan& plan, const plan::Limits& limits,
                                          int64_t budget) const;

 private:
  Explainer::Sites described_sites() const;
  Explainer explain(const plan::Plan& plan) const;

  const TrackedGraph& graph_;
  passes::Extract step_;
  passes::Dialect dialect_{.repeats_bits = false};
  Sites sites_;
};

}  // namespace wholebatch::python
