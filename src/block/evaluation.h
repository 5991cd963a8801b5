#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>

#include "passes/extract.h"
#include "plan/plan.h"

namespace wholebatch {

using Values = std::vector<ir::ValueId>;

/// By their index among the roots, the memory to which values may be delivered. See
/// Note [Deliveries].
using Targets = std::map<int32_t, at::Tensor>;

/// A part of the recorded graph, with the plan that computes it.
struct Evaluation {
  enum class Repeats : uint8_t { No, IfItFits, Always };

  /// In the recorded graph.
  Values roots;
  passes::Extract step;
  plan::Limits limits;
  std::shared_ptr<const plan::Plan> plan;
  /// Whether it takes the micro-batches of an earlier read. See Note [Selections that last].
  Repeats repeats_read = Repeats::No;
  Targets targets;
};

}  // namespace wholebatch
