#include "rules/call.h"

#include <c10/core/WrapDimMinimal.h>

#include <numeric>

namespace wholebatch::rules {
namespace {

bool is_out_variant_of(const c10::FunctionSchema& out, const c10::FunctionSchema& functional) {
  const auto& inputs = functional.arguments();
  if (functional.is_mutable() || functional.returns().empty() ||
      out.arguments().size() != inputs.size() + functional.returns().size()) {
    return false;
  }
  for (size_t i = 0; i < out.arguments().size(); ++i) {
    const c10::Argument& argument = out.arguments()[i];
    const bool matches =
        i < inputs.size()
            ? argument.name() == inputs[i].name() && *argument.type() == *inputs[i].type()
            : argument.is_out() && argument.type()->kind() == c10::TypeKind::TensorType;
    if (!matches) {
      return false;
    }
  }
  return true;
}

template <class Matches>
std::optional<c10::OperatorHandle> find_overload(const c10::OperatorHandle& op, Matches matches) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  // Only ATen's operators are looked for, and those are all registered before the first call.
  static const auto& overloads = *[&] {
    auto* by_name = new std::unordered_multimap<std::string, std::string>;
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      by_name->emplace(name.name, name.overload_name);
    }
    return by_name;
  }();
  const auto [begin, end] = overloads.equal_range(op.operator_name().name);
  for (auto it = begin; it != end; ++it) {
    auto other = dispatcher.findSchema({it->first, it->second});
    if (other && matches(other->schema())) {
      return other;
    }
  }
  return std::nullopt;
}

}  // namespace

int32_t argument_index(const c10::FunctionSchema& schema, std::string_view name) {
  if (name.size() == 1 && name[0] >= '0' && name[0] <= '9') {
    return name[0] - '0' < std::ssize(schema.arguments()) ? name[0] - '0' : -1;
  }
  return schema.argumentIndexWithName(name).value_or(-1);
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

bool is_builtin(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.starts_with("aten::") || name.starts_with("wholebatch::");
}

bool Call::has(std::string_view name) const {
  if (index(name) < 0) {
    return false;
  }
  const c10::IValue& value = (*this)[name];
  return value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

const c10::IValue& Call::operator[](std::string_view name) const {
  const int32_t found = index(name);
  TORCH_INTERNAL_ASSERT(found >= 0, "wholebatch: ", op_->schema(), " has no argument ", name);
  return (*arguments_)[found];
}

std::optional<at::Tensor> Call::optional_tensor(std::string_view name) const {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

std::vector<int64_t> Call::dims(std::string_view name, int64_t rank) const {
  std::vector<int64_t> dims;
  if (has(name)) {
    const c10::IValue& value = (*this)[name];
    dims = value.isInt() ? std::vector{value.toInt()} : value.toIntVector();
  }
  for (int64_t& dim : dims) {
    dim = c10::maybe_wrap_dim(dim, rank);
  }
  if (dims.empty() || rank == 0) {
    dims.resize(rank);
    std::iota(dims.begin(), dims.end(), 0);
  }
  return dims;
}

Stack Call::call_with(
    std::initializer_list<std::pair<std::string_view, c10::IValue>> changes) const {
  Stack stack = *arguments_;
  for (const auto& [name, value] : changes) {
    stack.at(index(name)) = value;
  }
  op_->callBoxed(stack);
  return stack;
}

std::optional<c10::OperatorHandle> out_variant(const c10::OperatorHandle& op) {
  return find_overload(op,
                       [&](const auto& other) { return is_out_variant_of(other, op.schema()); });
}

std::optional<c10::OperatorHandle> functional_variant(const c10::OperatorHandle& op) {
  return find_overload(op,
                       [&](const auto& other) { return is_out_variant_of(op.schema(), other); });
}

}  // namespace wholebatch::rules
