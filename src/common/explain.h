#pragma once

// Putting a plan into the user's words, for every front end.

#include <functional>
#include <span>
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

class Explainer {
 public:
  /// Gives `describe_site` of a node.
  using Sites = std::function<std::string(ir::NodeId)>;

  Explainer(const plan::Subgraph& subgraph, const plan::Plan& plan, Sites sites)
      : subgraph_(subgraph), plan_(plan), sites_(std::move(sites)) {}

  /// Adds the plan's memory, phases and sweeps. `spent` was in use before it. `reader` is what
  /// needed its values in mid-step, if anything did.
  void add_to(Report& report, int64_t spent, const std::string& reader) const;

  /// What needs the plan's `least_bytes`.
  std::string hungriest() const;

  /// Says what would mend a costly plan. `has_spill` is whether the front end has that option.
  std::string cost_warning(std::span<const ir::ValueId> roots, const plan::Limits& planned,
                           int64_t budget, bool has_spill) const;

 private:
  std::string describe(plan::OpId id) const;

  const plan::Subgraph& subgraph_;
  const plan::Plan& plan_;
  Sites sites_;
};

}  // namespace wholebatch
