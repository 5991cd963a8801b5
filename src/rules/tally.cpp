#include "rules/tally.h"

#include <atomic>
#include <mutex>

namespace wholebatch::rules {
namespace {

struct Counts {
  std::atomic<int> watchers = 0;
  std::mutex mutex;
  Tally tally;
};

Counts& counts() {
  static Counts counts;
  return counts;
}

Tally add_watchers(int change) {
  const std::scoped_lock lock(counts().mutex);
  counts().watchers += change;
  return counts().tally;
}

}  // namespace

Tally start_tally() { return add_watchers(1); }

Tally stop_tally() { return add_watchers(-1); }

void note_use(const c10::OperatorHandle& op, Use use) {
  if (counts().watchers > 0) {
    const c10::OperatorName& name = op.operator_name();
    const std::scoped_lock lock(counts().mutex);
    ++counts().tally[{name.name + "." + name.overload_name, use}];
  }
}

}  // namespace wholebatch::rules
