#include "block/keeper.h"

namespace wholebatch {
namespace {

Survivors::Group joined(Survivors::Group group, const Survivors::Group& more) {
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
  const Survivors::Group whole = joined(wanted.required, wanted.large);
  return {joined(whole, wanted.optional), whole, wanted.required};
}

std::vector<ir::ValueId> Keeper::due() const {
  Survivors wanted = survivors();
  if (journal_.gradients().empty()) {
    std::erase_if(wanted.optional,
                  [](const record::Tracked* tracked) { return tracked->differentiates_batch; });
  }
  std::vector<ir::ValueId> values =
      values_of(joined(joined(wanted.required, wanted.large), wanted.optional));
  std::erase_if(values, [&](ir::ValueId id) { return !trace_.is_work(id); });
  return values;
}

}  // namespace wholebatch
