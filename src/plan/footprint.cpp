#include "plan/footprint.h"

#include <algorithm>

namespace wholebatch::plan {
namespace {

/// Whether the op writes its first result over this operand.
bool overwrites(const Program& program, OpId id, size_t operand, std::span<const SlotId> reusable) {
  const Op& op = program.ops[id];
  if (!op.signature->operands[operand].reusable || op.operands[operand] == kNone) {
    return false;
  }
  const SlotId buffer = program.slots[op.operands[operand]].buffer;
  const auto shows_buffer = [&](SlotId slot) {
    return slot != kNone && program.slots[slot].buffer == buffer;
  };
  return std::ranges::find(reusable, buffer) != reusable.end() &&
         program.slots[buffer].bytes == program.results(id)[0].bytes &&
         std::ranges::count_if(op.operands, shows_buffer) == 1;
}

}  // namespace

Footprint& Footprint::operator+=(Footprint other) {
  fixed += other.fixed;
  per_row += other.per_row;
  return *this;
}

Footprint& Footprint::operator-=(Footprint other) {
  return *this += {-other.fixed, -other.per_row};
}

Footprint footprint(int64_t bytes, Layout layout) {
  constexpr double kPadding = 64;  // A micro-batch is aligned by itself.
  const auto size = static_cast<double>(bytes);
  return layout && bytes > 0 ? Footprint{kPadding, size / layout.rows} : Footprint{size, 0};
}

Footprint working_set(const Program& program, OpId id, std::span<const SlotId> reusable) {
  const Op& op = program.ops[id];
  Footprint total;
  if (op.kind != Op::Kind::Compute) {
    return total;
  }
  const Signature& signature = *op.signature;
  const bool on_device = signature.results.empty() || signature.results[0].device == program.device;
  const bool is_partial = program.is_barrier(id);
  total += footprint(on_device ? signature.fixed_workspace : 0, {});
  bool in_place = false;
  for (size_t i = 0; i < op.operands.size(); ++i) {
    const Layout layout = signature.rule.operand_layout(i, op.cut);
    total += footprint(on_device ? signature.operands[i].workspace : 0, layout);
    total +=
        footprint(on_device && is_partial ? signature.operands[i].partial_workspace : 0, layout);
    in_place = in_place || overwrites(program, id, i, reusable);
    if (op.operands[i] != kNone && layout && !program.slots[op.operands[i]].split) {
      // A slice that is not one stretch of memory is copied, by the executor or by the kernel.
      const Signature::Result& type = program.slots[op.operands[i]].type();
      const bool copied = layout.outer(type.geometry.sizes) > 1 ||
                          (type.geometry.is_dense() && !type.geometry.rows_are_outermost(layout));
      total +=
          footprint(copied && type.device == program.device ? type.geometry.bytes() : 0, layout);
    }
  }
  for (const Slot& result : program.results(id)) {
    total += footprint(on_device ? result.type().workspace : 0, result.split);
    const bool fused =
        result.total != kNone && signature.accumulates && result.type().sum_itemsize == 0;
    if (!fused && !std::exchange(in_place, false)) {
      total += footprint(result);
    }
    if (result.total != kNone && result.type().sum_itemsize > 0) {
      total += footprint(program.slots[result.total].accumulator_bytes, {});  // Its widened copy.
    }
  }
  return total;
}

}  // namespace wholebatch::plan
