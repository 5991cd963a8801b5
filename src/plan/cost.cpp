#include "plan/cost.h"

#include <algorithm>

namespace wholebatch::plan {
namespace {

double traffic(const Geometry& geometry) {
  const int64_t touched = std::min(geometry.bytes(), geometry.span().size());
  return static_cast<double>(touched) / kMemoryBytesPerSecond;
}

double spill_traffic(const Slot& slot) {
  return static_cast<double>(slot.type().geometry.bytes()) / kSpillBytesPerSecond;
}

OpCost cost_of(const Program& program, OpId id) {
  const Op& op = program.ops[id];
  if (op.kind != Op::Kind::Compute && op.kind != Op::Kind::Gather && op.kind != Op::Kind::Term) {
    return {};
  }
  OpCost cost{op.signature != nullptr ? work_of(*op.signature) : 0, kSecondsPerCall};
  const auto operands = program.operands[id];
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i] != kNone) {
      const double pass = traffic(program.slots[operands[i]].type().geometry);
      const bool repeated =
          op.cut && op.signature != nullptr && !op.signature->rule.operand_layout(i, op.cut);
      cost.work += pass;
      cost.overhead += repeated ? pass : 0;
    }
  }
  for (const SlotId slot : program.results(id)) {
    if (const Slot& result = program.slots[slot];
        op.kind == Op::Kind::Compute && op.cut && !result.split) {
      cost.overhead += (op.signature->accumulates ? 1 : 3) * traffic(result.type().geometry);
    }
  }
  return cost;
}

}  // namespace

double work_of(const Signature& signature) {
  if (signature.kind != Signature::Kind::Compute) {
    return 0;
  }
  double work = signature.flops / kFlopsPerSecond;
  for (const Signature::Result& result : signature.results) {
    work += traffic(result.geometry);
  }
  return work;
}

std::vector<OpCost> op_costs(const Program& program) {
  std::vector<OpCost> costs(program.ops.size());
  for (OpId id = 0; id < std::ssize(costs); ++id) {
    costs[id] = cost_of(program, id);
  }
  return costs;
}

double store_cost(const Slot& slot, bool spilled) {
  const double copy = slot.split ? 2 * traffic(slot.type().geometry) : 0;
  return spilled ? spill_traffic(slot) : copy;
}

double load_cost(const Slot& slot, bool spilled) {
  const Geometry& geometry = slot.type().geometry;
  const double copy =
      !slot.split || geometry.rows_are_outermost(slot.split) ? 0 : 2 * traffic(geometry);
  return copy + (spilled ? spill_traffic(slot) : 0);
}

}  // namespace wholebatch::plan
