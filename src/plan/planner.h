#pragma once

// The planner's front door.
//
//   Subgraph subgraph(graph, roots);
//   auto plan = cached_plan(subgraph, roots, Limits{.bytes = 1 << 30});
//   if (!plan->fits) { /* plan->least_bytes would do */ }

#include <memory>
#include <span>

#include "plan/plan.h"

namespace wholebatch::plan {

/// The cheapest plan that the search finds inside the limits. More bytes never make it costlier.
Plan make_plan(const Subgraph& subgraph, std::span<const ValueId> roots, const Limits& limits);

/// The same, from a bounded cache that is keyed by the subgraph's structure. Thread-safe.
std::shared_ptr<const Plan> cached_plan(const Subgraph& subgraph, std::span<const ValueId> roots,
                                        const Limits& limits);

}  // namespace wholebatch::plan
