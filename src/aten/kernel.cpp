#include "aten/kernel.h"

#include <ATen/Parallel.h>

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

at::ScalarType partial_dtype(at::ScalarType dtype) {
  if (c10::isReducedFloatingType(dtype)) {
    return at::kFloat;
  }
  return dtype == at::kComplexHalf ? at::kComplexFloat : dtype;
}

at::ScalarType total_dtype(at::ScalarType dtype, ir::Combiner combiner) {
  if (combiner == ir::Combiner::Sum) {
    return partial_dtype(dtype);
  }
  // A running product needs the range. A log-sum-exp grows by ever smaller steps, and needs the
  // precision.
  const bool needs_double =
      combiner == ir::Combiner::Product || combiner == ir::Combiner::LogSumExp;
  if (!needs_double || at::isIntegralType(dtype, /*includeBool=*/true)) {
    return dtype;
  }
  return at::isComplexType(dtype) ? at::kComplexDouble : at::kDouble;
}

int64_t HeapUse::bytes(int64_t numel) const {
  if (lane_bytes == 0 || numel == 0) {
    return shared_bytes;
  }
  const double lanes = std::min<double>(static_cast<double>(numel) / static_cast<double>(lane_size),
                                        at::get_num_threads());
  return shared_bytes + static_cast<int64_t>(lanes * static_cast<double>(lane_bytes));
}

void Kernel::add_result(TensorType type) {
  Result result;
  result.geometry = std::move(type.geometry);
  result.device = device_code(type.element.device);
  result.is_discrete = at::isIntegralType(type.element.dtype, /*includeBool=*/true);
  results.push_back(std::move(result));
  elements.push_back(type.element);
  rule.combiners.emplace_back();
  set_combiner(results.size() - 1, ir::Combiner::None);
}

void Kernel::set_combiner(size_t result, ir::Combiner combiner) {
  rule.combiners[result] = combiner;
  // A result with no combiner is still a total if it adds up partial sums.
  const at::ScalarType dtype = elements[result].dtype;
  const at::ScalarType total =
      total_dtype(dtype, combiner == ir::Combiner::None ? ir::Combiner::Sum : combiner);
  results[result].sum_itemsize = total == dtype ? 0 : static_cast<int64_t>(c10::elementSize(total));
}

}  // namespace wholebatch
