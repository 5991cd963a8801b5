#pragma once

// The limits that a user sets, as every front end reads them.

#include <cstdint>
#include <optional>
#include <string>

#include "wholebatch/errors.h"
#include "wholebatch/options.h"

namespace wholebatch {

/// What the operating system, and any container, would let this process take.
int64_t free_host_bytes();

/// The bytes that an amount comes to on a device with so many free.
int64_t budget_of(Amount amount, int64_t free_bytes);

/// Throws for a cap on the rows of a micro-batch that cannot work.
void check_micro_batch(std::optional<int64_t> micro_batch);

/// `what` needs the bytes, and `advice` is the way out.
BudgetError budget_error(int64_t needed, int64_t budget, const std::string& what,
                         const std::string& advice);

/// A warning, if the budget is more than the device has free.
std::optional<std::string> doubt_about(int64_t budget, int64_t free_bytes,
                                       const std::string& device);

}  // namespace wholebatch
