#pragma once

#include "plan/plan.h"

namespace wholebatch::plan {

/// What is in memory at the plan's peak. Its bodies must have their own already.
Census take_census(const Problem& problem, const Plan& plan);

}  // namespace wholebatch::plan
