#pragma once

// From a retention to a plan: its steps, their memory, and the largest micro-batches that fit.

#include <functional>
#include <limits>
#include <optional>

#include "plan/plan.h"

namespace wholebatch::plan {

/// What a plan is wanted for, so that one which cannot serve is given up early.
struct Goal {
  /// It must fit its limits, at no more than this cost.
  double cost = std::numeric_limits<double>::infinity();
  /// If set, it must only need less than this, and takes the least micro-batches.
  std::optional<int64_t> less_than;
};

/// The body of a sweep that fits in so many bytes, or null. With no bytes given, the one that needs
/// the least. See Note [Nesting].
using Nester = std::function<std::shared_ptr<const Body>(const Script&, std::optional<int64_t>)>;

/// Gives a sweep of so many rows its micro-batch, whatever would fit, or zero to leave it open.
/// With one row it is nested, if it can be.
using Sizer = std::function<int64_t(int64_t rows)>;

std::optional<Plan> assemble(const Problem& problem, const Retention& retention,
                             const Limits& limits, const Goal& goal, const Nester& nester = {},
                             const Sizer& sizer = {});

}  // namespace wholebatch::plan
