#pragma once

// The planner's front door.
//
//   Extract step = passes::extract(recorded, tracker, roots, {});
//   step.graph.number_sources();
//   auto plan = cached_plan(step.graph, Limits{.bytes = 1 << 30});
//   if (!plan->fits) { /* plan->least_bytes would do */ }

#include <memory>

#include "plan/plan.h"

namespace wholebatch::plan {

/// What is wanted where nothing fits.
enum class Refusal : uint8_t {
  Explained,  ///< The plan that needs the least.
  Quick,      ///< Any plan whose `fits` is false.
};

/// The cheapest plan that the search finds inside the limits. More bytes never make it costlier.
Plan make_plan(const Graph& graph, const Limits& limits, const passes::Dialect& dialect = {},
               Refusal refusal = Refusal::Explained);

/// The same, from a bounded cache that is keyed by the graph's structure. Thread-safe.
std::shared_ptr<const Plan> cached_plan(const Graph& graph, const Limits& limits,
                                        const passes::Dialect& dialect = {},
                                        Refusal refusal = Refusal::Explained);

/// Micro-batches of the user's batch so small that the graph's backward pass is likely to fit in
/// them too.
MicroBatches cautious_micro_batches(const Graph& graph, const Limits& limits);

/// Whether its copies of weights are large enough for processes to choose a form together.
bool has_lean_forms(const Graph& graph);

}  // namespace wholebatch::plan
