#include "plan/deliveries.h"

#include <algorithm>
#include <set>
#include <utility>

namespace wholebatch::plan {
namespace {

constexpr size_t kMostLightOps = 64;

/// Whether the op is such as an optimizer runs for a parameter of so many elements.
bool is_light(const Program& program, OpId id, int64_t numel) {
  const Op& op = program.ops[id];
  if (op.kind != Op::Kind::Compute || op.cut || op.signature->flops > 0) {
    return false;
  }
  const int64_t own = program.slots[op.first_result].type().geometry.numel();
  return own == numel || own == 1;
}

}  // namespace

Deliveries::Deliveries(const Program& program) {
  for (const auto& [output, leaves] : program.overwritten) {
    const int64_t numel = program.slots[program.operands[output][0]].type().geometry.numel();
    std::set<OpId> light{output};
    std::set<OpId> awaited;
    for (std::vector<OpId> open{output}; !open.empty();) {
      const OpId id = open.back();
      open.pop_back();
      for (const SlotId input : program.inputs[id]) {
        const OpId maker = program.slots[input].op;
        if (light.contains(maker) || program.ops[maker].kind == Op::Kind::Leaf) {
          continue;
        }
        if (light.size() < kMostLightOps && is_light(program, maker, numel)) {
          light.insert(maker);
          open.push_back(maker);
        } else {
          awaited.insert(maker);
        }
      }
    }
    // Whole readers of what it overwrites may be waiting for it in turn, so it runs ahead of those.
    for (const SlotId leaf : leaves) {
      std::ranges::copy_if(program.readers[leaf], std::inserter(awaited, awaited.end()),
                           [&](OpId reader) {
                             const Op& op = program.ops[reader];
                             return op.cut || (op.signature != nullptr && op.signature->flops > 0);
                           });
    }
    for (const OpId id : awaited) {
      waiters_.emplace(id, waiting_.size());
    }
    waiting_.push_back({{light.begin(), light.end()}, static_cast<int32_t>(awaited.size())});
  }
}

void Deliveries::note_done(OpId id) {
  const auto [first, last] = waiters_.equal_range(id);
  for (const size_t index : std::ranges::subrange(first, last) | std::views::values) {
    if (Waiting& waiting = waiting_[index]; --waiting.missing == 0) {
      ready_.insert(ready_.end(), waiting.ops.begin(), waiting.ops.end());
    }
  }
  waiters_.erase(first, last);
}

std::vector<OpId> Deliveries::take_ready() { return std::exchange(ready_, {}); }

}  // namespace wholebatch::plan
