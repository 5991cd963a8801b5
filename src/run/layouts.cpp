#include "run/layouts.h"

#include <ATen/Context.h>

#include <set>

#include "aten/kernel.h"
#include "run/ties.h"

namespace wholebatch::run {
namespace {

using plan::Op;
using plan::OpId;
using plan::Program;
using plan::SlotId;

bool is_convolution(const Op& op) {
  return op.cut && op.kind == Op::Kind::Compute &&
         (op.signature->name == "aten::convolution" ||
          op.signature->name == "aten::convolution_backward");
}

bool takes_any_order(const Op& op) {
  static const std::set<std::string_view> kNames{
      "aten::max_pool2d_with_indices", "aten::max_pool2d_with_indices_backward",
      "wholebatch::batch_norm_apply",  "wholebatch::batch_norm_input_grad",
      "wholebatch::batch_norm_sums",   "wholebatch::moments"};
  if (op.kind != Op::Kind::Compute) {
    return false;
  }
  const Kernel& kernel = as_kernel(*op.signature);
  const bool is_elementwise = kernel.call.op && kernel.name.starts_with("aten::") &&
                              kernel.call.op->hasTag(at::Tag::pointwise) &&
                              kernel.slicing.window_argument < 0;
  return is_elementwise || is_convolution(op) || kNames.contains(kernel.name);
}

bool is_batch_of_images(const plan::Slot& slot) {
  const ir::Geometry& geometry = slot.type().geometry;
  return slot.split.dim == 0 && geometry.rank() == 4 && slot.split.rows == geometry.sizes[0] &&
         geometry.is_contiguous();
}

bool can_turn(const Program& program, SlotId id) {
  const plan::Slot& slot = program.slots[id];
  const Op& maker = program.producer(id);
  if (slot.buffer != id || !is_batch_of_images(slot) || program.axes[maker.axis].slides ||
      !takes_any_order(maker)) {
    return false;
  }
  return std::ranges::all_of(program.readers[id], [&](OpId reader) {
    const auto is_view_of_it = [&](SlotId operand) {
      return operand != ir::kNone && operand != id && program.slots[operand].buffer == id;
    };
    return takes_any_order(program.ops[reader]) &&
           std::ranges::none_of(program.operands[reader], is_view_of_it);
  });
}

}  // namespace

std::vector<bool> find_channels_last(const plan::Plan& plan) {
  const Program& program = *plan.program;
  if (program.device != 0 || plan.sweeps.empty() || !at::hasMKLDNN() ||
      !at::globalContext().userEnabledMkldnn() ||
      std::ranges::any_of(plan.sweeps, [](const plan::Sweep& sweep) { return !!sweep.body; })) {
    return {};
  }
  std::vector<OpId> open;
  for (const OpId id : program.op_ids()) {
    if (!is_convolution(program.ops[id])) {
      continue;
    }
    // A second derivative convolves transposed images, which would be copied to and fro.
    const plan::Slot& image = program.slots[program.operands[id][0]];
    if (!is_batch_of_images(image) ||
        as_kernel(*program.ops[id].signature).elements[0].dtype != at::kFloat) {
      return {};
    }
    open.push_back(id);
  }
  if (open.empty()) {
    return {};
  }
  if (const std::vector<bool> is_tied = find_tied_ops(program);
      !is_tied.empty() && std::ranges::any_of(open, [&](OpId id) { return is_tied[id]; })) {
    return {};
  }
  std::vector<bool> is_turned(program.slots.size());
  std::vector<bool> is_seen(is_turned.size());
  const auto visit = [&](SlotId id) {
    if (!is_seen[id] && can_turn(program, id)) {
      is_turned[id] = true;
      open.push_back(program.slots[id].op);
      std::ranges::copy(program.readers[id], std::back_inserter(open));
    }
    is_seen[id] = true;
  };
  while (!open.empty()) {
    const OpId id = open.back();
    open.pop_back();
    std::ranges::for_each(program.inputs[id], visit);
    std::ranges::for_each(program.results(id), visit);
  }
  return is_turned;
}

}  // namespace wholebatch::run
