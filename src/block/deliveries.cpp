#include "block/deliveries.h"

#include <bit>

#include "aten/storage.h"
#include "wholebatch/errors.h"

namespace wholebatch {
namespace {

constexpr const char* kPartlyApplied =
    "wholebatch: with atomic=False, this step was partly applied: some gradients, parameters or "
    "optimizer state are new, and others are not. Go back to a checkpoint.";

}  // namespace

Targets targets_of(const Survivors::Group& group, const record::Trace& trace) {
  Targets targets;
  int32_t root = 0;
  for (const record::Tracked* tracked : group) {
    for (const record::Segment& segment : tracked->segments) {
      if (tracked->birth == record::Tracked::Birth::Before) {
        TensorType type = trace.type(segment.value);
        type.geometry.offset = segment.span.begin / type.geometry.itemsize;
        targets[root] =
            tensor_over(borrow_data(tracked->storage.lock()), type.geometry, type.element);
      }
      ++root;
    }
  }
  return targets;
}

void deliver_to(Targets targets, Evaluation& evaluation, record::Trace& trace) {
  // By address, since several storages can show one memory. No two targets overlap: see
  // Note [Lent memory].
  std::vector<plan::Delivery>& deliveries = evaluation.limits.deliveries;
  std::multimap<int64_t, std::pair<ir::Span, size_t>> by_end;
  for (const auto& [root, target] : targets) {
    const auto begin = std::bit_cast<intptr_t>(target.const_data_ptr());
    const ir::Span span{begin, begin + static_cast<int64_t>(target.nbytes())};
    by_end.insert({span.end, {span, deliveries.size()}});
    deliveries.push_back({root, {}});
  }
  for (ir::NodeId leaf = 0; leaf < evaluation.step.leaf_count && !targets.empty(); ++leaf) {
    const ir::Span read = trace.inputs().addresses(evaluation.step.old_values[leaf]);
    for (auto next = by_end.upper_bound(read.begin);
         next != by_end.end() && next->second.first.overlaps(read); ++next) {
      deliveries[next->second.second].overwritten.push_back(leaf);
    }
  }
  evaluation.targets = std::move(targets);
}

void rethrow_as_partly_applied() {
  try {
    throw;
  } catch (const BudgetError& error) {
    throw BudgetError(c10::str(error.what(), "\n", kPartlyApplied), error.needed_bytes(),
                      error.budget_bytes());
  } catch (c10::Error& error) {
    error.add_context(kPartlyApplied);
    throw;
  }
}

}  // namespace wholebatch
