#include "run/invoke.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include "rules/call.h"
#include "rules/tally.h"

namespace wholebatch::run {
namespace {

ir::Layout operand_layout(const Invocation& call, size_t operand) {
  return call.kernel.rule.operand_layout(operand, call.cut);
}

ir::Geometry sized(const Invocation& call, size_t operand, const ir::Geometry& geometry) {
  const ir::Layout layout = operand_layout(call, operand);
  return layout ? geometry.piece(layout, call.rows.count) : geometry;
}

at::Tensor fresh_result(const Invocation& call, size_t result) {
  return allocate(*call.geometries[result], call.kernel.elements[result]);
}

bool can_become(const Invocation& call, const at::Tensor& tensor, size_t result) {
  return is_sole_owner(tensor) &&
         conforms(tensor, *call.geometries[result], call.kernel.elements[result]);
}

/// The tensor itself if it can serve as the result, and otherwise a copy that can.
at::Tensor own(const Invocation& call, at::Tensor tensor, size_t result) {
  return can_become(call, tensor, result) ? std::move(tensor)
                                          : fresh_result(call, result).copy_(tensor);
}

/// Zeros of an operand's shape that take no memory, unless the kernel must see its strides.
at::Tensor stand_in(const Invocation& call, size_t operand) {
  const TensorType type = call.kernel.operand_types[operand].densified();
  const ir::Geometry geometry = sized(call, operand, type.geometry);
  if (call.kernel.operands[operand].shape_only && !geometry.is_contiguous()) {
    return allocate(geometry, type.element);
  }
  return allocate(ir::contiguous({}, geometry.itemsize), type.element)
      .zero_()
      .expand(geometry.sizes);
}

/// Some kernels take it for granted that what their forward returned is still contiguous, and read
/// it by pointer. The rows of a whole value need not be.
void make_dense(Invocation& call, size_t operand) {
  const TensorType& type = call.kernel.operand_types[operand];
  at::Tensor& tensor = call.operands[operand];
  if (tensor.defined() && !tensor.is_non_overlapping_and_dense() && type.geometry.is_dense() &&
      operand_layout(call, operand)) {
    tensor = allocate(sized(call, operand, type.geometry), type.element).copy_(tensor);
  }
}

void prepare_operands(Invocation& call) {
  const Kernel& kernel = call.kernel;
  for (size_t i = 0; i < call.operands.size() && !kernel.takes_any_strides; ++i) {
    make_dense(call, i);
  }
  const bool partial = call.cut && !kernel.rule.result_layout(0, call.cut);
  if (kernel.addend >= 0 && partial && call.rows.begin > 0) {
    call.operands[kernel.addend] = stand_in(call, kernel.addend);
  }
  for (const int32_t counter : kernel.counters) {
    if (at::Tensor& index = call.operands[counter]; operand_layout(call, counter)) {
      index = at::arange(index.numel(), index.options()).view(index.sizes());
    }
  }
  for (size_t result = 0; result < kernel.written.size(); ++result) {
    at::Tensor& target = call.operands[kernel.written[result]];
    target = target.defined() ? own(call, std::move(target), result) : fresh_result(call, result);
  }
  for (size_t i = 0; i < call.operands.size(); ++i) {
    if (!call.operands[i].defined() && kernel.direct == nullptr) {
      call.operands[i] = stand_in(call, i);
    }
  }
}

/// {first, length, stride}: the runs of the full result's memory that this micro-batch holds.
std::vector<int64_t> window_of(const Invocation& call) {
  const ir::Layout layout = call.kernel.rule.result_layout(0, call.cut);
  const int64_t row = call.kernel.results[0].geometry.strides[layout.dim] * layout.inner;
  return {call.rows.begin * row, call.rows.count * row, layout.rows * row};
}

Stack make_stack(const Invocation& call) {
  const Kernel& kernel = call.kernel;
  Stack stack;
  stack.reserve(kernel.arguments.size() + 1);
  stack.assign(kernel.arguments.begin(), kernel.arguments.end());
  unshare_lists(stack);
  for (size_t i = 0; i < call.operands.size(); ++i) {
    set_tensor_at(stack, kernel.operand_positions[i], call.operands[i]);
  }
  for (size_t i = 0; i < call.scalars.size(); ++i) {
    stack[kernel.scalar_arguments[i]] = call.scalars[i];
  }
  if (call.cut) {
    for (const Kernel::SizeArgument size : kernel.size_arguments) {
      stack[size.index] = size.operand < 0
                              ? c10::IValue(call.geometries[0]->sizes)
                              : c10::IValue(call.operands[size.operand].size(size.dim));
    }
    if (kernel.window_argument >= 0) {
      stack[kernel.window_argument] = window_of(call);
    }
  }
  return stack;
}

at::Tensor conform(const Invocation& call, at::Tensor tensor, size_t result) {
  const ir::Geometry& geometry = *call.geometries[result];
  if (call.kernel.results[result].opaque ||
      conforms(tensor, geometry, call.kernel.elements[result])) {
    return tensor;
  }
  TORCH_CHECK(tensor.sizes() == at::IntArrayRef(geometry.sizes), "wholebatch: ", call.kernel.name,
              " returned the shape ", tensor.sizes(), " where its meta kernel promised ",
              at::IntArrayRef(geometry.sizes));
  return fresh_result(call, result).copy_(tensor);
}

/// The operand that the result can be written over, if the kernel has a form that does so.
const at::Tensor* reusable_operand(const Invocation& call) {
  const Kernel& kernel = call.kernel;
  const bool can_reuse = kernel.direct != nullptr || kernel.op_into || kernel.op_in_place;
  for (size_t i = 0; i < call.operands.size() && can_reuse; ++i) {
    if (kernel.operands[i].reusable && can_become(call, call.operands[i], 0)) {
      return &call.operands[i];
    }
  }
  return nullptr;
}

/// The default dtype when the call was recorded, if it decided the result's and is another now.
/// It does for a factory with no dtype, and for arithmetic that takes integers to floating point.
std::optional<at::ScalarType> former_default_dtype(const Kernel& kernel) {
  const auto is_integral = [](const TensorType& type) {
    return at::isIntegralType(type.element.dtype, /*includeBool=*/true);
  };
  if (kernel.elements.empty() || !kernel.op ||
      !std::ranges::all_of(kernel.operand_types, is_integral)) {
    return std::nullopt;
  }
  const at::ScalarType dtype = c10::toRealValueType(kernel.elements[0].dtype);
  if (!at::isFloatingType(dtype) || dtype == c10::get_default_dtype_as_scalartype() ||
      rules::Call(*kernel.op, kernel.arguments).has("dtype")) {
    return std::nullopt;
  }
  return dtype;
}

void call_as_recorded(const Kernel& kernel, const c10::OperatorHandle& op, Stack& stack) {
  if (const auto dtype = former_default_dtype(kernel)) {
    const auto restore = c10::make_scope_exit(
        [present = c10::get_default_dtype()] { c10::set_default_dtype(present); });
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(*dtype));
    op.callBoxed(stack);
  } else {
    op.callBoxed(stack);
  }
}

Tensors call_operator(Invocation& call) {
  const Kernel& kernel = call.kernel;
  prepare_operands(call);
  const at::Tensor* reused = reusable_operand(call);
  Stack stack = make_stack(call);
  const at::AutoGradMode grad_mode(kernel.grad_mode);
  if (reused != nullptr && kernel.op_into) {
    stack.emplace_back(*reused);
  }
  const auto& op =
      reused == nullptr ? kernel.op : (kernel.op_into ? kernel.op_into : kernel.op_in_place);
  TORCH_INTERNAL_ASSERT(op.has_value());
  call_as_recorded(kernel, *op, stack);

  Tensors results;
  for (const int32_t operand : kernel.written) {
    results.push_back(conform(call, call.operands[operand], results.size()));
  }
  for (const Position position : kernel.return_positions) {
    at::Tensor tensor = tensor_at(stack, position);
    results.push_back(tensor.defined() ? conform(call, std::move(tensor), results.size()) : tensor);
  }
  return results;
}

Tensors call_direct(Invocation& call) {
  RECORD_FUNCTION(call.kernel.name,
                  std::vector<c10::IValue>(call.operands.begin(), call.operands.end()));
  prepare_operands(call);
  const at::Tensor* reused = reusable_operand(call);
  Tensors results{reused != nullptr ? *reused : fresh_result(call, 0)};
  while (results.size() < call.geometries.size()) {
    results.push_back(fresh_result(call, results.size()));
  }
  call.kernel.direct(make_stack(call), results);
  return results;
}

at::Tensor fill(const Invocation& call) {
  at::Tensor result = fresh_result(call, 0);
  if (call.kernel.fill) {
    result.fill_(*call.kernel.fill);
  } else if (!call.scalars.empty()) {
    result.fill_(call.scalars[0].toScalar());
  }
  return result;
}

at::Tensor scatter(Invocation& call) {
  at::Tensor base = own(call, std::move(call.operands[0]), 0);
  const TensorType& window = call.kernel.window;
  alias(base, sized(call, 1, window.geometry), window.element).copy_(call.operands[1]);
  return base;
}

void begin(const Invocation& call) {
  const Kernel& kernel = call.kernel;
  TORCH_CHECK(!kernel.definition || !kernel.definition->expired(), "wholebatch: ", kernel.name,
              " was unregistered or defined again before its recorded calls had run. Define it "
              "before the block.");
  if (kernel.op && call.cut && call.rows.count < call.cut.rows) {
    rules::note_use(*kernel.op, rules::Use::Cut);
  }
}

}  // namespace

Tensors invoke(Invocation call) {
  begin(call);
  switch (call.kernel.method) {
    case Kernel::Method::Fill:
      return {fill(call)};
    case Kernel::Method::Copy:
      return {own(call, std::move(call.operands.back()), 0)};
    case Kernel::Method::Scatter:
      return {scatter(call)};
    case Kernel::Method::Call:
      break;
  }
  return call.kernel.direct != nullptr ? call_direct(call) : call_operator(call);
}

void invoke_accumulating(Invocation call, const at::Tensor& total) {
  RECORD_FUNCTION(call.kernel.name,
                  std::vector<c10::IValue>(call.operands.begin(), call.operands.end()));
  begin(call);
  prepare_operands(call);
  call.kernel.accumulate(total, make_stack(call));
}

}  // namespace wholebatch::run
