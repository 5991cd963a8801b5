#include "plan/problem.h"

namespace wholebatch::plan {

int64_t Limits::most_at_once(int64_t rows) const {
  if (!is_longer_than_batch(rows)) {
    return micro_batch;
  }
  return micro_batch >= split_rows ? INT64_MAX : (micro_batch * rows - 1) / split_rows + 1;
}

Problem::Problem(Program of, const Sharing* sharing, int parts)
    : program(std::make_shared<const Program>(std::move(of))),
      costs(op_costs(*program)),
      schedule(std::make_shared<const Schedule>(make_schedule(*program, costs, parts))),
      sharing(sharing),
      workspace(sharing != nullptr ? sharing->workspace(*program, schedule->sweeps)
                                   : std::vector<Sharing::Workspace>(schedule->sweeps.size())) {
  for (const OpId id : program->op_ids()) {
    if (const Op::Kind kind = program->ops[id].kind;
        kind == Op::Kind::Compute || kind == Op::Kind::Local) {
      plain_work += costs[id].work;
      plain_cost += costs[id].work + device_of(program->device).seconds_per_call;
    }
  }
}

int64_t Problem::own_bytes(SlotId id) const {
  const Slot& slot = program->slots[id];
  if (sharing == nullptr || !slot.split) {
    return slot.bytes;
  }
  return (slot.bytes + slot.split.rows - 1) / slot.split.rows * own(slot.split.rows).count;
}

}  // namespace wholebatch::plan
