#include "aten/kernel.h"

namespace wholebatch {
namespace {

bool is_operand(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

bool may_hold_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

}  // namespace

at::Tensor tensor_at(const Stack& stack, Position position) {
  const c10::IValue& argument = stack[position.index];
  const c10::IValue& value = position.item < 0 ? argument : argument.toListRef()[position.item];
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

void set_tensor_at(Stack& stack, Position position, at::Tensor tensor) {
  if (position.item < 0) {
    stack[position.index] = std::move(tensor);
  } else {
    stack[position.index].toList().set(position.item, std::move(tensor));
  }
}

void unshare_lists(Stack& stack) {
  for (c10::IValue& value : stack) {
    if (may_hold_tensors(value)) {
      value = value.toList().copy();
    }
  }
}

std::vector<Position> tensor_positions(const Stack& stack) {
  std::vector<Position> positions;
  for (int32_t index = 0; index < std::ssize(stack); ++index) {
    if (is_operand(stack[index])) {
      positions.push_back({index, -1});
    } else if (may_hold_tensors(stack[index])) {
      for (int32_t item = 0; const c10::IValue& value : stack[index].toListRef()) {
        if (is_operand(value)) {
          positions.push_back({index, item});
        }
        ++item;
      }
    }
  }
  return positions;
}

void Kernel::add_result(TensorType type) {
  Result result;
  result.geometry = std::move(type.geometry);
  result.device = device_code(type.element.device);
  result.sum_itemsize = c10::isReducedFloatingType(type.element.dtype) ? sizeof(float) : 0;
  results.push_back(std::move(result));
  elements.push_back(type.element);
  rule.combiners.push_back(ir::Combiner::None);
}

}  // namespace wholebatch
