#include "run/compiled_region.h"

#include <map>
#include <set>

namespace wholebatch::run {
namespace {

using plan::OpId;
using plan::SlotId;

/// The call's arguments for a result of these sizes, less its operands.
Stack arguments_of(const Kernel& kernel, std::span<const c10::IValue> scalars,
                   const ir::Shape& sizes) {
  Stack arguments = kernel.call.arguments;
  for (size_t i = 0; i < scalars.size(); ++i) {
    arguments[kernel.call.scalar_arguments[i]] = scalars[i];
  }
  for (const Slicing::SizeArgument size : kernel.slicing.size_arguments) {
    TORCH_INTERNAL_ASSERT(size.operand < 0 && arguments[size.index].isList());
    arguments[size.index] = sizes;
  }
  return arguments;
}

}  // namespace

CompiledRegion::CompiledRegion(const plan::Program& program, const plan::Script& script,
                               Region region, Pieces& pieces, Compiler& compiler) {
  const auto steps = std::span(script.steps).subspan(region.begin, region.end - region.begin);
  std::set<SlotId> alive;
  for (const plan::Step step : steps) {
    alive.insert(program.ops[step.id].first_result);
  }
  // A whole slot can be read in several layouts.
  using Shown = std::tuple<SlotId, int32_t, int64_t>;
  const auto shown_by = [&](OpId id, size_t index) {
    const SlotId slot = program.operands[id][index];
    const plan::Op& op = program.ops[id];
    const ir::Layout layout =
        program.slots[slot].split ? ir::Layout{} : op.signature->rule.operand_layout(index, op.cut);
    return Shown{slot, layout.dim, layout.inner};
  };
  std::map<Shown, int32_t> values;
  for (const plan::Step step : steps) {
    for (size_t index = 0; const SlotId slot : program.operands[step.id]) {
      if (slot != ir::kNone && !alive.contains(program.slots[slot].buffer) &&
          values.try_emplace(shown_by(step.id, index), inputs_.size()).second) {
        inputs_.emplace_back(step.id, index);
        recipe_->inputs.push_back(type_of(pieces.operand_of(step.id, index)));
        recipe_->inputs.back().geometry.offset = 0;
      }
      ++index;
    }
  }

  const auto value_of = [&](SlotId id) { return values.at({id, -1, 1}); };
  const auto add = [&](SlotId id, Recipe::Instruction instruction) {
    values[{id, -1, 1}] = static_cast<int32_t>(inputs_.size() + recipe_->instructions.size());
    recipe_->instructions.push_back(std::move(instruction));
  };
  for (const plan::Step step : steps) {
    const plan::Op& op = program.ops[step.id];
    const Kernel& kernel = as_kernel(op.signature->origin());
    Recipe::Instruction instruction{.kernel = &kernel, .type = pieces.piece_type(op.first_result)};
    for (size_t index = 0; const SlotId slot : program.operands[step.id]) {
      if (slot != ir::kNone && !values.contains(shown_by(step.id, index))) {
        add(slot,
            {.operands = {value_of(program.slots[slot].buffer)}, .type = pieces.piece_type(slot)});
      }
      if (slot != ir::kNone) {
        instruction.operands.push_back(values.at(shown_by(step.id, index)));
      }
      ++index;
    }
    if (kernel.implementation.method == Implementation::Method::Call) {
      instruction.arguments =
          arguments_of(kernel, pieces.scalars_of(step.id), instruction.type.geometry.sizes);
    }
    recipe_->signatures.push_back(kernel.shared_from_this());
    add(op.first_result, std::move(instruction));
  }

  for (size_t index = region.begin; index < region.end; ++index) {
    std::ranges::for_each(script.dying[index], [&](SlotId id) { alive.erase(id); });
  }
  outputs_.assign(alive.begin(), alive.end());
  std::ranges::transform(outputs_, std::back_inserter(recipe_->outputs), value_of);
  function_ = compiler.find_or_compile(recipe_);
}

bool CompiledRegion::run(Pieces& pieces) const {
  if (!function_) {
    return false;
  }
  std::vector<at::Tensor> inputs;
  for (const auto& [op, index] : inputs_) {
    const TensorType& type = recipe_->inputs[inputs.size()];
    if (!conforms(inputs.emplace_back(pieces.operand_of(op, index)), type.geometry, type.element)) {
      return false;
    }
  }
  const std::vector<at::Tensor> results = function_(inputs);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto& [geometry, element] =
        recipe_->instructions[recipe_->outputs[i] - inputs.size()].type;
    const at::Tensor& flat = results.at(i);
    TORCH_INTERNAL_ASSERT(flat.numel() == geometry.numel() && flat.is_contiguous() &&
                          element_of(flat) == element);
    pieces.set_piece(outputs_[i], alias(flat, geometry, element));
  }
  return true;
}

}  // namespace wholebatch::run
