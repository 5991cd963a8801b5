#pragma once

#include "plan/schedule.h"

namespace wholebatch::plan {

/// The schedule of a spread batch, with its rounds. See Note [Spread]. It also shrinks the
/// program's split slots to this process's rows.
Schedule make_spread_schedule(Program& program, const std::vector<OpCost>& costs,
                              const Spread& spread);

}  // namespace wholebatch::plan
