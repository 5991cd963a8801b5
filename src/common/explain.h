#pragma once

// Putting a plan into the user's words, for every front end.

#include <functional>
#include <set>
#include <string>

#include "plan/plan.h"
#include "wholebatch/report.h"

namespace wholebatch {

/// An operator call as the user would know it. `where` is the user's line, or empty.
std::string describe_site(const std::string& name, const std::string& where);

/// Counts an operator that took a split tensor whole for want of a rule. Throws if `strict`.
void add_whole_op(Report& report, const std::string& name, const std::string& where, bool strict);

/// A sentence for the end of an error, if an operator lacked a rule.
std::string blame_whole_op(const Report& report);

/// Whether the plan costs so much more than the plain step that the user should hear of it.
bool is_costly(const plan::Plan& plan, const plan::Limits& limits);

/// What a block held before a plan began.
struct Spent {
  int64_t graph_bytes = 0;
  int64_t other_bytes = 0;

  int64_t bytes() const { return graph_bytes + other_bytes; }
};

class Explainer {
 public:
  /// Gives `describe_site` of a node of the graph.
  using Sites = std::function<std::string(ir::NodeId)>;

  /// `graph` is what was planned. If `batches` has the lengths that the user split, no axis of
  /// another length is called the batch.
  Explainer(const ir::Graph& graph, const plan::Plan& plan, Sites sites,
            std::set<int64_t> batches = {})
      : graph_(graph), plan_(plan), sites_(std::move(sites)), batches_(std::move(batches)) {}

  /// Adds the plan's memory, phases and sweeps. `reader` is what needed its values in mid-step, if
  /// anything did.
  void add_to(Report& report, Spent spent, const std::string& reader) const;

  /// What runs at the plan's peak.
  std::string hungriest() const;
  /// What is in memory then.
  Breakdown breakdown(Spent spent) const;

  /// Says what would mend a costly plan. `has_spill` is whether the front end has that option.
  std::string cost_warning(const plan::Limits& planned, const passes::Dialect& dialect,
                           int64_t budget, bool has_spill) const;

 private:
  void add_sweeps(Report& report, const plan::Plan& plan, const std::string& prefix,
                  int64_t depth) const;
  std::string describe(const plan::Program& program, plan::OpId barrier) const;

  const ir::Graph& graph_;
  const plan::Plan& plan_;
  Sites sites_;
  std::set<int64_t> batches_;
};

}  // namespace wholebatch
