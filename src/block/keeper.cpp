#include "block/keeper.h"

#include <unordered_set>

namespace wholebatch {
namespace {

Survivors::Group joined_groups(Survivors::Group group, const Survivors::Group& more) {
  group.insert(group.end(), more.begin(), more.end());
  return group;
}

}  // namespace

Survivors Keeper::survivors() const {
  Survivors found = find_survivors(storages_, trace_, journal_, kept_, account_.budget());
  if (options_.batch_across != nullptr) {  // The rows of other processes come only if asked for.
    found.optional.clear();
  }
  return found;
}

std::vector<Survivors::Group> Keeper::choices() const {
  const Survivors wanted = survivors();
  const Survivors::Group whole = joined_groups(wanted.required, wanted.large);
  return {joined_groups(whole, wanted.optional), whole, wanted.required};
}

std::vector<ir::ValueId> Keeper::due() const {
  Survivors wanted = survivors();
  if (journal_.gradients().empty()) {
    std::erase_if(wanted.optional,
                  [](const record::Tracked* tracked) { return tracked->differentiates_batch; });
  }
  if (!trace_.has_batch()) {  // Nothing marks its activations, so only their size tells.
    constexpr int64_t kSmall = 4096;
    std::unordered_set<const record::Tracked*> gradients;
    for (const at::Tensor& gradient : journal_.gradients()) {
      gradients.insert(storages_.find(gradient));
    }
    const auto is_activation = [&](const record::Tracked* tracked) {
      return tracked->birth == record::Tracked::Birth::Inside && !gradients.contains(tracked) &&
             tracked->segments[0].span.size() > kSmall;
    };
    std::erase_if(wanted.required, is_activation);
    std::erase_if(wanted.large, is_activation);
  }
  std::vector<ir::ValueId> values =
      values_of(joined_groups(joined_groups(wanted.required, wanted.large), wanted.optional));
  std::erase_if(values, [&](ir::ValueId id) { return !trace_.is_work(id); });
  return values;
}

}  // namespace wholebatch
