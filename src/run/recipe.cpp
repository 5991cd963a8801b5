#include "run/recipe.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>

#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <sstream>

namespace wholebatch::run {
namespace {

using Method = Implementation::Method;

/// The most compiled forms of one structure, and of one at the same shapes.
constexpr size_t kMostShapes = 32;
constexpr size_t kMostScalars = 2;

/// The dimensions from the outermost in memory.
std::vector<int64_t> memory_order(const ir::Geometry& geometry) {
  std::vector<int64_t> order(geometry.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(),
                           [&](int64_t dim) { return geometry.strides[dim]; });
  return order;
}

at::Tensor flattened(const at::Tensor& tensor, const ir::Geometry& dense) {
  return tensor.permute(memory_order(dense)).reshape(-1);
}

/// `flat.as_strided(view)` by reshaping and slicing, through which a compiler can fuse. Undefined
/// if the strides do not nest.
at::Tensor nested_view(const at::Tensor& flat, const ir::Geometry& view) {
  std::vector<int64_t> dims = memory_order(view);
  std::erase_if(dims, [&](int64_t dim) { return view.sizes[dim] == 1 || view.strides[dim] == 0; });
  std::vector<int64_t> sizes;
  int64_t outer = flat.numel();
  for (const int64_t dim : dims) {
    const int64_t stride = view.strides[dim];
    if (outer % stride != 0 || view.offset % outer / stride + view.sizes[dim] > outer / stride) {
      return {};
    }
    sizes.push_back(std::exchange(outer, stride) / stride);
  }
  sizes.push_back(outer);
  at::Tensor result = flat.reshape(sizes).select(-1, view.offset % outer);
  for (int64_t i = 0; const int64_t dim : dims) {
    result = result.narrow(i, view.offset / view.strides[dim] % sizes[i], view.sizes[dim]);
    ++i;
  }
  std::vector<int64_t> places(dims.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::sort(places, {}, [&](int64_t place) { return dims[place]; });
  result = result.permute(places);
  for (int64_t dim = 0; dim < view.rank(); ++dim) {
    result = std::ranges::count(dims, dim) == 0 ? result.unsqueeze(dim) : result;
  }
  return result.expand(view.sizes);
}

at::Tensor view_of(const at::Tensor& base, const ir::Geometry& dense, const ir::Geometry& view) {
  const at::Tensor flat = flattened(base, dense);
  const at::Tensor nested = nested_view(flat, view);
  return nested.defined() ? nested : flat.clone().as_strided(view.sizes, view.strides, view.offset);
}

at::Tensor call(const Recipe::Instruction& instruction, const std::vector<at::Tensor>& values) {
  const Kernel& kernel = *instruction.kernel;
  const auto& [geometry, element] = instruction.type;
  if (kernel.implementation.method == Method::Fill) {
    return at::full(geometry.sizes, kernel.implementation.fill.value(),
                    at::device(element.device).dtype(element.dtype));
  }
  if (kernel.implementation.method == Method::Copy) {
    return values[instruction.operands.back()].expand(geometry.sizes).clone();
  }
  Stack stack = instruction.arguments;
  unshare_lists(stack);
  for (size_t i = 0; i < instruction.operands.size(); ++i) {
    const at::Tensor& operand = values[instruction.operands[i]];
    const bool is_written = i == 0 && !kernel.call.written.empty();
    set_tensor_at(stack, kernel.call.operand_positions[i], is_written ? operand.clone() : operand);
  }
  if (!kernel.call.op) {  // It is `add_to_slice`.
    const at::Tensor& other = stack.back().toTensor();
    const at::Tensor& term = stack[0].toTensor();
    const int64_t dim = stack[2].toInt();
    const int64_t start = stack[3].toInt();
    if (term.dim() < other.dim()) {
      return other.select_scatter(other.select(dim, start) + term, dim, start);
    }
    const int64_t end = stack[4].toInt();
    const int64_t step = stack[5].toInt();
    return other.slice_scatter(other.slice(dim, start, end, step) + term, dim, start, end, step);
  }
  kernel.call.op->callBoxed(stack);
  return stack[0].toTensor();
}

void write_value(std::ostream& text, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    text << c10::IValue(value.toTensor().item());
  } else if (!value.isTensor() && !value.isTensorList()) {
    text << value;
  }
  text << ',';
}

void write_type(std::ostream& text, const TensorType& type) {
  text << at::IntArrayRef(type.geometry.sizes) << at::IntArrayRef(type.geometry.strides)
       << type.geometry.offset << type.element.dtype << type.element.device << ';';
}

}  // namespace

// Inductor computes these as ATen does, up to rounding. NaN stays NaN, though `pow` and `gelu` may
// treat an infinite operand otherwise.
bool can_replay(const Kernel& kernel) {
  static const std::set<std::string_view> kNames{"abs",
                                                 "add",
                                                 "addcmul",
                                                 "cat",
                                                 "cos",
                                                 "div",
                                                 "exp",
                                                 "gelu",
                                                 "gelu_backward",
                                                 "leaky_relu",
                                                 "leaky_relu_backward",
                                                 "log",
                                                 "masked_fill",
                                                 "mul",
                                                 "neg",
                                                 "pow",
                                                 "reciprocal",
                                                 "relu",
                                                 "rsqrt",
                                                 "rsub",
                                                 "select_backward",
                                                 "sgn",
                                                 "sigmoid",
                                                 "sigmoid_backward",
                                                 "silu",
                                                 "silu_backward",
                                                 "sin",
                                                 "slice_backward",
                                                 "sqrt",
                                                 "sub",
                                                 "sum",
                                                 "tanh",
                                                 "tanh_backward",
                                                 "threshold_backward",
                                                 "where"};
  const auto is_real = [](const Element& element) {
    return (at::isReducedFloatingType(element.dtype) ? c10::elementSize(element.dtype) == 2
                                                     : at::isFloatingType(element.dtype)) &&
           element == element.resolved();
  };
  const auto is_usable = [&](const TensorType& type) {
    return (is_real(type.element) || type.element.dtype == at::kBool) &&
           type.element.device == kernel.elements[0].device && type.geometry.numel() > 0;
  };
  if (kernel.results.size() != 1 || !is_real(kernel.elements[0]) || kernel.call.promotes_to ||
      kernel.results[0].geometry.numel() == 0 ||
      !std::ranges::all_of(kernel.call.operand_types, is_usable)) {
    return false;
  }
  const Implementation& implementation = kernel.implementation;
  if (implementation.method != Method::Call) {
    return (implementation.method == Method::Copy && !kernel.call.operand_types.empty()) ||
           (implementation.method == Method::Fill && implementation.fill);
  }
  std::string_view name = kernel.name;
  if (!kernel.call.op || !name.starts_with("aten::")) {
    return name == "add_to_slice";
  }
  name.remove_prefix(std::size("aten::") - 1);
  name.remove_suffix(name.ends_with('_') ? 1 : 0);
  const std::string& overload = kernel.call.op->operator_name().overload_name;
  return kNames.contains(name) && !overload.ends_with("_mode") &&
         (name != "pow" || kernel.operands.size() == 1) &&
         std::ranges::none_of(kernel.operands, &Kernel::Operand::shape_only);
}

Recipe::Keys Recipe::keys() const {
  std::ostringstream structure;
  std::ostringstream shapes;
  std::ostringstream scalars;
  std::ranges::for_each(inputs, [&](const TensorType& type) { write_type(shapes, type); });
  for (const auto& [kernel, operands, arguments, type] : instructions) {
    structure << (kernel != nullptr ? kernel->name : "view") << at::ArrayRef(operands);
    write_type(shapes, type);
    if (kernel == nullptr) {
      continue;
    }
    structure << (kernel->call.op ? kernel->call.op.value().operator_name().overload_name : "");
    for (const Position position : kernel->call.operand_positions) {
      structure << '@' << position.index << '.' << position.item;
    }
    structure << at::ArrayRef(kernel->call.scalar_arguments) << kernel->call.written.size();
    write_value(shapes, kernel->implementation.fill);
    for (int32_t index = 0; const c10::IValue& argument : arguments) {
      const bool is_data = std::ranges::count(kernel->call.scalar_arguments, index++) > 0;
      write_value(is_data ? scalars : shapes, argument);
    }
  }
  structure << at::ArrayRef(outputs);
  shapes << at::get_num_threads();
  return {structure.str(), shapes.str(), scalars.str()};
}

std::vector<at::Tensor> Recipe::replay(std::vector<at::Tensor> values) const {
  const auto geometry = [&](int32_t value) -> const ir::Geometry& {
    return instructions[value - inputs.size()].type.geometry;
  };
  for (const Instruction& instruction : instructions) {
    const TensorType& type = instruction.type;
    const int32_t base = instruction.kernel == nullptr ? instruction.operands[0] : -1;
    values.push_back(base >= 0 ? view_of(values[base], geometry(base), type.geometry)
                               : call(instruction, values).to(type.element.dtype));
    TORCH_INTERNAL_ASSERT(values.back().sizes() == at::IntArrayRef(type.geometry.sizes));
  }
  std::vector<at::Tensor> results;
  results.reserve(outputs.size());
  for (const int32_t output : outputs) {
    results.push_back(flattened(values[output], geometry(output)).contiguous());
  }
  return results;
}

Compiler::Function Compiler::find_or_compile(std::shared_ptr<const Recipe> recipe) {
  using ByScalars = std::map<std::string, Function>;
  // Never destroyed, since the functions belong to a front end that may have gone by then.
  static auto& known = *new std::map<std::string, std::map<std::string, ByScalars>>;
  static std::mutex mutex;

  const Recipe::Keys keys = recipe->keys();
  {
    const std::scoped_lock lock(mutex);
    auto& by_shapes = known[keys.structure];
    if (by_shapes.size() >= kMostShapes && !by_shapes.contains(keys.shapes)) {
      return {};
    }
    const ByScalars& by_scalars = by_shapes[keys.shapes];
    if (const auto found = by_scalars.find(keys.scalars); found != by_scalars.end()) {
      return found->second;
    }
    if (by_scalars.size() >= kMostScalars) {
      return {};
    }
  }
  Function function = compile(std::move(recipe));
  const std::scoped_lock lock(mutex);
  return known[keys.structure][keys.shapes]
      .try_emplace(keys.scalars, std::move(function))
      .first->second;
}

}  // namespace wholebatch::run
