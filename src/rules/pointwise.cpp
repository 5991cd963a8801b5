// Operators that work element by element, and copies.

#include <unordered_set>

#include "aten/internals.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

bool is_like_result(const Kernel& kernel, size_t operand) {
  const TensorType& type = kernel.call.operand_types[operand];
  return type.element == kernel.elements[0] &&
         type.geometry.same_arrangement(kernel.results[0].geometry);
}

/// Operators whose `out=` kernel is a single pass, so that it may write over an operand.
bool may_overwrite_operands(const std::string& name) {
  static const std::unordered_set<std::string> kNames{"aten::add",
                                                      "aten::sub",
                                                      "aten::mul",
                                                      "aten::div",
                                                      "aten::neg",
                                                      "aten::exp",
                                                      "aten::log",
                                                      "aten::sqrt",
                                                      "aten::rsqrt",
                                                      "aten::pow",
                                                      "aten::reciprocal",
                                                      "aten::addcmul",
                                                      "aten::addcdiv",
                                                      "aten::tanh",
                                                      "aten::sigmoid",
                                                      "aten::silu",
                                                      "aten::leaky_relu",
                                                      "aten::elu",
                                                      "aten::where",
                                                      "aten::tanh_backward",
                                                      "aten::sigmoid_backward",
                                                      "aten::silu_backward",
                                                      "aten::gelu_backward",
                                                      "aten::threshold_backward",
                                                      "aten::leaky_relu_backward"};
  return kNames.contains(name);
}

void allow_reuse(Builder& builder) {
  Kernel& kernel = builder.kernel();
  const c10::OperatorName& name = builder.op().operator_name();
  if (name.name == "aten::relu") {
    kernel.implementation.op_in_place =
        c10::Dispatcher::singleton().findSchema({"aten::relu_", ""});
  } else if (may_overwrite_operands(name.name)) {
    kernel.implementation.op_into = out_variant(builder.op());
    if (kernel.implementation.op_into && !has_kernel(*kernel.implementation.op_into, at::kCPU)) {
      kernel.implementation.op_into
          .reset();  // A generated variant computes a fresh result and copies it.
    }
  }
  for (size_t i = 0; i < kernel.operands.size() &&
                     (kernel.implementation.op_into || kernel.implementation.op_in_place);
       ++i) {
    kernel.operands[i].reusable = is_like_result(kernel, i);
  }
}

void add(Builder& builder) {
  pointwise(builder);
  Kernel& kernel = builder.kernel();
  // Calls share a kernel whatever their alpha, except that the integer 1 has one of its own.
  const c10::IValue& alpha = builder["alpha"];
  kernel.linear = kernel.operands.size() == 2 && is_like_result(kernel, 0) &&
                  is_like_result(kernel, 1) && alpha.isInt() && alpha.toInt() == 1;
}

void copy(Builder& builder) {
  builder.pointwise();
  Kernel& kernel = builder.kernel();
  if (kernel.call.written.empty() || !builder.operands("src").empty()) {
    kernel.implementation.method = Implementation::Method::Copy;
    kernel.operands.back().reusable = is_like_result(kernel, kernel.operands.size() - 1);
    kernel.uploads = kernel.call.operand_types.back().element.device.is_cpu() &&
                     ir::is_accelerator(kernel.results[0].device);
  }
  if (!kernel.call.written.empty()) {
    builder.shape_only("self");
  }
}

/// Only the CPU fills the buffer that the backward reads.
void fix_log_sigmoid(const Call& /*call*/, at::Device device, Stack& returns) {
  const at::Tensor output = returns[0].toTensor();
  returns[1] = device.is_cpu() ? output.new_empty(output.sizes()) : output.new_empty({0});
}

}  // namespace

void pointwise(Builder& builder) {
  builder.pointwise();
  const Kernel& kernel = builder.kernel();
  at::ScalarType widest = kernel.elements[0].dtype;
  for (const TensorType& type : kernel.call.operand_types) {
    const bool wider = c10::elementSize(type.element.dtype) > c10::elementSize(widest);
    widest = wider && type.geometry.rank() > 0 ? type.element.dtype : widest;
  }
  if (builder.index("condition") < 0 && builder.index("mask") < 0) {
    builder.copies_to_dtype(widest);
  }
  allow_reuse(builder);
}

void add_pointwise(Table& table) {
  const auto add_all = [&](Table::Names names, const Describe& describe) {
    for (const char* name : names) {
      table[name] = {.describe = describe, .scalars_are_data = true};
    }
  };
  add_all({"add.Tensor"}, add);
  add_all({"clone", "_to_copy", "copy_", "lift_fresh_copy"}, copy);
  // PyTorch does not tag these.
  add_all({"masked_fill",
           "floor_divide",
           "rsub",
           "complex",
           "polar",
           "hardswish",
           "hardswish_backward",
           "elu_backward",
           "hardshrink_backward",
           "hardsigmoid_backward",
           "hardtanh_backward",
           "leaky_relu_backward",
           "mish_backward",
           "softplus_backward",
           "softshrink_backward",
           "_prelu_kernel",
           "_prelu_kernel_backward",
           "log_sigmoid_backward",
           "__lshift__",
           "__rshift__",
           "__ilshift__",
           "__irshift__"},
          pointwise);
  table["log_sigmoid_forward"] = {.describe = pointwise, .fix_returns = fix_log_sigmoid};
  table.lower({"rrelu_with_noise_backward"}, decompose);
}

}  // namespace wholebatch::rules
