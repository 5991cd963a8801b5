#pragma once

// Which pending values outlive a block.

#include <vector>

#include "record/journal.h"
#include "record/storages.h"

namespace wholebatch {

/// The storages that are still referenced and wait for data, by how firm their claim is.
struct Survivors {
  using Group = std::vector<record::Tracked*>;

  /// Pending writes to real tensors, their new `.data`, gradients, what `keep` names, and small
  /// whole values.
  Group required;
  /// Whole values of more than an eighth of the budget. They go only if the step cannot fit.
  Group large;
  /// Split values, smallest first, up to an eighth of the budget. The others are dropped.
  Group optional;
};

Survivors find_survivors(record::Storages& storages, const record::Trace& trace,
                         const record::Journal& journal, const std::vector<at::Tensor>& kept,
                         int64_t budget);

/// The pending storages that were made in the block and owe nothing to the batch's data.
Survivors::Group find_constants(record::Storages& storages, const record::Trace& trace);

std::vector<ir::ValueId> values_of(const Survivors::Group& group);

}  // namespace wholebatch
