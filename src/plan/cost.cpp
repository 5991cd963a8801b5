#include "plan/cost.h"

#include <algorithm>

namespace wholebatch::plan {
namespace {

double traffic(const Signature::Result& type) {
  const int64_t touched = std::min(type.geometry.bytes(), type.geometry.span().size());
  return static_cast<double>(touched) / device_of(type.device).memory_bytes_per_second;
}

double spill_traffic(const Signature::Result& type) {
  return static_cast<double>(type.geometry.bytes()) / device_of(type.device).spill_bytes_per_second;
}

OpCost cost_of(const Program& program, OpId id) {
  const Op& op = program.ops[id];
  if (op.kind != Op::Kind::Compute && op.kind != Op::Kind::Local && op.kind != Op::Kind::Gather &&
      op.kind != Op::Kind::Term) {
    return {};
  }
  OpCost cost{op.signature != nullptr ? work_of(*op.signature) : 0,
              device_of(program.device).seconds_per_call};
  // The pieces of a lookup together touch its whole side once. See Note [Lookups].
  const Factor::Side side =
      op.signature != nullptr ? op.signature->rule.side(op.cut) : Factor::Side::None;
  const bool patches = op.signature != nullptr && op.signature->patch_bytes > 0;
  const auto operands = program.operands[id];
  for (size_t i = patches ? 1 : 0; i < operands.size(); ++i) {
    if (operands[i] != kNone && (op.signature == nullptr || !op.signature->uploads)) {
      const Signature::Result& type = program.slots[operands[i]].type();
      const double pass = traffic(type);
      const bool repeated =
          op.cut && op.signature != nullptr && !op.signature->rule.operand_layout(i, op.cut) &&
          (side == Factor::Side::None || (side == Factor::Side::Table && type.is_discrete));
      cost.work += pass;
      cost.overhead += repeated ? pass : 0;
    }
  }
  for (const SlotId slot : program.results(id)) {
    if (const Slot& result = program.slots[slot];
        op.kind == Op::Kind::Compute && op.cut && !result.split &&
        (side == Factor::Side::None || !op.signature->accumulates)) {
      cost.overhead += (op.signature->accumulates ? 1 : 3) * traffic(result.type());
    }
  }
  return cost;
}

}  // namespace

double work_of(const Signature& signature) {
  if (signature.kind != Signature::Kind::Compute || signature.results.empty()) {
    return 0;
  }
  const Signature::Result& first = signature.results[0];
  const Device& device = device_of(first.device);
  if (signature.patch_bytes > 0) {
    return static_cast<double>(signature.patch_bytes) / device.memory_bytes_per_second;
  }
  const bool is_half = first.geometry.itemsize < static_cast<int64_t>(sizeof(float));
  double work =
      signature.flops / (is_half ? device.half_flops_per_second : device.flops_per_second);
  for (const Signature::Result& result : signature.results) {
    work += signature.uploads || signature.is_remote ? spill_traffic(result) : traffic(result);
  }
  return work;
}

std::vector<OpCost> op_costs(const Program& program) {
  std::vector<OpCost> costs(program.ops.size());
  for (OpId id = 0; id < std::ssize(costs); ++id) {
    costs[id] = cost_of(program, id);
    if (!program.ops[id].cut) {
      continue;
    }
    for (const Program::LocalStep& step : program.local_steps(id)) {
      costs[id].overhead += costs[step.op].work + costs[step.op].overhead;
      costs[id].local_work += costs[step.op].work;
    }
  }
  return costs;
}

double store_cost(const Slot& slot, bool spilled) {
  const double copy = slot.split ? 2 * traffic(slot.type()) : 0;
  return spilled ? spill_traffic(slot.type()) : copy;
}

double load_cost(const Slot& slot, bool spilled) {
  const Geometry& geometry = slot.type().geometry;
  const double copy =
      !slot.split || geometry.rows_are_outermost(slot.split) ? 0 : 2 * traffic(slot.type());
  return copy + (spilled ? spill_traffic(slot.type()) : 0);
}

}  // namespace wholebatch::plan
