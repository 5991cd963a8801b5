#pragma once

#include "plan/plan.h"
#include "plan/retain.h"

namespace wholebatch::plan {

/// Turns the choices into steps, works out their memory, and gives each sweep the largest
/// micro-batch that fits. Where spilling is allowed and helps, whole values wait on disk between
/// distant uses.
Plan assemble(const std::shared_ptr<const Program>& program, const Schedule& schedule,
              const std::vector<OpCost>& costs, const Retention& retention, const Limits& limits);

/// Whether `plan` fits at a lower cost than `other`, or else comes closer to fitting.
bool is_better(const Plan& plan, const Plan& other);

}  // namespace wholebatch::plan
