#pragma once

#include "plan/plan.h"
#include "plan/retain.h"

namespace wholebatch::plan {

/// Turns the choices into steps, works out their memory, and gives each sweep the largest
/// micro-batch that fits. With `spill_wholes`, whole values wait on disk between distant uses.
Plan assemble(const std::shared_ptr<const Program>& program, const Schedule& schedule,
              const std::vector<OpCost>& costs, const Retention& retention, bool spill_wholes,
              const Limits& limits);

}  // namespace wholebatch::plan
