#include "record/infer.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/DefaultDtype.h>

#include <unordered_set>

#include "aten/internals.h"
#include "aten/tensor_state.h"
#include "record/miniature.h"

namespace wholebatch::record {
namespace {

at::Device result_device(const rules::Call& call, const Kernel& kernel) {
  if (call.has("device")) {
    const at::Device device = call["device"].toDevice();
    if (device.is_cpu() || device.is_meta()) {
      return device.type();
    }
    return device.has_index() ? device : current_device(device.type());
  }
  const auto elsewhere =
      std::ranges::find_if(kernel.call.operand_types,
                           [](const TensorType& type) { return !type.element.device.is_cpu(); });
  return elsewhere == kernel.call.operand_types.end() ? at::Device(at::kCPU)
                                                      : elsewhere->element.device;
}

Stack run_meta(const Kernel& kernel, const rules::Call& call, const OperatorInfo& info,
               at::Device device) {
  Stack stack = call.arguments();
  unshare_lists(stack);
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    set_tensor_at(stack, kernel.call.operand_positions[i], meta_like(kernel.call.operand_types[i]));
  }
  if (const int32_t argument = call.index("device"); argument >= 0) {
    stack[argument] = at::Device(at::kMeta);
  }
  const KernelScope scope;
  const at::AutoGradMode grad_mode(kernel.call.grad_mode);
  if (info.entry->meta) {
    stack = info.entry->meta({call.op(), stack});
  } else {
    try {
      call.op().callBoxed(stack);
    } catch (const c10::Error&) {
      if (!can_try_miniature(call, info)) {
        throw;
      }
      stack = returns_by_miniature(call, info);
    }
  }
  if (info.entry->fix_returns) {
    info.entry->fix_returns(call, device, stack);
  }
  return stack;
}

bool compares_with_real_number(const rules::Call& call) {
  static const std::unordered_set<std::string_view> kComparisons{
      "aten::eq", "aten::ne", "aten::lt", "aten::le", "aten::gt", "aten::ge"};
  if (!kComparisons.contains(call.op().operator_name().name)) {
    return false;
  }
  const c10::IValue& other = call["other"];
  return other.isTensor() ? other.toTensor().is_floating_point() : other.isDouble();
}

/// The default dtype belongs to the process, and may be another when the call runs. This writes
/// into the call what the default decides: a factory's dtype, or what integers are converted to.
void fix_default_dtype(Kernel& kernel, const rules::Call& call) {
  const auto is_integral = [](const TensorType& type) {
    return at::isIntegralType(type.element.dtype, /*includeBool=*/true);
  };
  if (kernel.elements.empty() || !rules::is_builtin(call.op()) || call.has("dtype") ||
      !std::ranges::all_of(kernel.call.operand_types, is_integral)) {
    return;
  }
  const at::ScalarType usual = c10::get_default_dtype_as_scalartype();
  const bool follows = std::ranges::any_of(kernel.elements, [&](const Element& element) {
    return c10::toRealValueType(element.dtype) == usual;
  });
  if (follows && call.index("dtype") >= 0) {
    kernel.call.arguments[call.index("dtype")] = kernel.elements[0].dtype;
  } else if (follows || compares_with_real_number(call)) {
    kernel.call.promotes_to = usual;
  }
}

/// Up to one lane a thread, a micro-batch takes less than the whole batch does.
void allow_for_heap(Kernel& kernel, HeapUse heap) {
  const int64_t numel = kernel.call.operand_types.at(0).geometry.numel();
  kernel.implementation.heap = heap;
  kernel.fixed_workspace = heap.bytes(numel);
  if (heap.lane_bytes > 0 && numel <= heap.lane_size * at::get_num_threads()) {
    kernel.operands[0].workspace += kernel.fixed_workspace - heap.shared_bytes;
    kernel.fixed_workspace = heap.shared_bytes;
  }
}

}  // namespace

at::Tensor meta_like(const TensorType& type) {
  at::Tensor tensor = meta_tensor(type.geometry.sizes, type.geometry.strides, type.element.dtype);
  tensor._set_conj(type.element.conj);
  tensor._set_neg(type.element.neg);
  return tensor;
}

void take_arguments(Kernel& kernel, const rules::Call& call, const OperatorInfo& info) {
  kernel.call.arguments = call.arguments();
  unshare_lists(kernel.call.arguments);
  kernel.call.operand_positions = tensor_positions(call.arguments());
  for (const Position position : kernel.call.operand_positions) {
    TensorType type = type_of(tensor_at(call.arguments(), position));
    type.geometry.offset = 0;
    if (info.writes[position.index]) {
      kernel.call.written.push_back(static_cast<int32_t>(kernel.operands.size()));
      kernel.add_result(type.densified());
    }
    const bool is_first_target = kernel.call.written.size() == 1 && info.writes[position.index];
    kernel.operands.push_back({.reusable = is_first_target && type.geometry.is_dense()});
    kernel.call.operand_types.push_back(std::move(type));
    set_tensor_at(kernel.call.arguments, position, at::Tensor());
  }
  for (size_t i = 0; i < kernel.call.arguments.size(); ++i) {
    if (is_scalar_data(call, info, i)) {
      kernel.call.scalar_arguments.push_back(static_cast<int32_t>(i));
      kernel.call.arguments[i] = c10::IValue();
    }
  }
}

bool take_returns(Kernel& kernel, const c10::FunctionSchema& schema, Stack returns,
                  at::Device device) {
  unshare_lists(returns);
  for (const Position position : tensor_positions(returns)) {
    const at::Tensor tensor = tensor_at(returns, position);
    set_tensor_at(returns, position, at::Tensor());
    if (schema.returns()[position.index].alias_info() != nullptr) {
      continue;
    }
    // Only these ask for strides. Other gaps are an accident of the meta kernel.
    if (!is_strided(tensor) ||
        (schema.name().ends_with("empty_strided") && !tensor.is_non_overlapping_and_dense())) {
      return false;
    }
    TensorType type = type_of(tensor).densified();
    type.element.device = device;
    kernel.add_result(std::move(type));
    kernel.call.return_positions.push_back(position);
  }
  kernel.call.returns = std::move(returns);
  return true;
}

void return_targets(const c10::FunctionSchema& schema, const Stack& arguments, Stack& returns) {
  for (size_t i = 0; i < returns.size(); ++i) {
    if (const c10::AliasInfo* alias = schema.returns()[i].alias_info()) {
      const auto is_target = [&](const c10::Argument& a) {
        return a.alias_info() != nullptr && *a.alias_info() == *alias;
      };
      returns[i] = arguments.at(std::ranges::find_if(schema.arguments(), is_target) -
                                schema.arguments().begin());
    }
  }
}

bool is_scalar_data(const rules::Call& call, const OperatorInfo& info, size_t argument) {
  const c10::IValue& value = call.arguments()[argument];
  if (value.isTensor()) {
    return value.toTensor().defined() && is_wrapped_number(value.toTensor());
  }
  if (!info.entry->scalars_are_data || value.isNone()) {
    return false;
  }
  // Scalar, Scalar? or Scalar[]
  const c10::TypePtr& type = call.op().schema().arguments()[argument].type();
  const auto inner = type->containedTypes();
  return (inner.empty() ? type : inner[0])->kind() == c10::TypeKind::NumberType;
}

namespace {

/// With no `returns`, it asks the meta kernel.
std::shared_ptr<Kernel> make_kernel(const rules::Call& call, const OperatorInfo& info,
                                    std::vector<int32_t> counters, std::optional<Stack> returns) {
  auto kernel = std::make_shared<Kernel>();
  kernel->name = info.name;
  kernel->call.op = call.op();
  kernel->call.grad_mode = at::GradMode::is_enabled();
  kernel->slicing.counters = std::move(counters);
  if (info.custom) {
    kernel->call.definition = info.custom->definition;
  }
  take_arguments(*kernel, call, info);
  const at::Device device = result_device(call, *kernel);
  const bool leaves_data =
      device.is_meta() && !kernel->call.operand_types.empty() &&
      std::ranges::none_of(kernel->call.operand_types,
                           [](const TensorType& type) { return type.element.device.is_meta(); });
  if (leaves_data || call.flag("pin_memory") ||
      !take_returns(*kernel, call.op().schema(),
                    returns ? std::move(*returns) : run_meta(*kernel, call, info, device),
                    device)) {
    return nullptr;
  }
  if (info.entry->describe) {
    rules::Builder builder(call, *kernel);
    info.entry->describe(builder);
    builder.finish();
  }
  if (info.entry->heap && device.is_cpu() && !kernel->operands.empty()) {
    allow_for_heap(*kernel, info.entry->heap(call));
  }
  fix_default_dtype(*kernel, call);
  rules::mark_ties(call, *kernel);
  kernel->accumulates = kernel->implementation.accumulate != nullptr;
  return kernel;
}

}  // namespace

std::shared_ptr<Kernel> infer_kernel(const rules::Call& call, const OperatorInfo& info,
                                     std::vector<int32_t> counters) {
  const std::shared_ptr<Kernel> kernel = make_kernel(call, info, counters, std::nullopt);
  std::optional<Stack> corrected = kernel ? corrected_returns(*kernel, call, info) : std::nullopt;
  return corrected ? make_kernel(call, info, std::move(counters), std::move(corrected)) : kernel;
}

}  // namespace wholebatch::record
