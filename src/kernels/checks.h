#pragma once

// Checks of a tensor's values. On a CPU they throw. Other devices assert without a wait, as
// PyTorch's own kernels do there.

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

namespace wholebatch::ops {

/// All elements must lie from `low` to `high`, which NaN does not.
void check_range(const at::Tensor& self, double low, double high, std::string_view message);

/// All indices other than `ignored` must be below `size` and not negative. `noun` names one.
void check_indices(const at::Tensor& indices, int64_t size, std::optional<int64_t> ignored,
                   std::string_view noun);

}  // namespace wholebatch::ops
