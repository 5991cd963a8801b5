#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "aten/kernel.h"

namespace wholebatch::rules {

/// The place of the argument with this name, or with this number, such as "0". Otherwise -1.
int32_t argument_index(const c10::FunctionSchema& schema, std::string_view name);

/// Whether the type is a tensor, an optional one, or a list of those.
bool holds_tensors(const c10::TypePtr& type);

/// Whether the operator is ATen's or the engine's. Those are never unregistered.
bool is_builtin(const c10::OperatorHandle& op);

/// One call of an operator, with its arguments by their names in the schema.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Stack& arguments) : op_(&op), arguments_(&arguments) {}

  const c10::OperatorHandle& op() const { return *op_; }
  const Stack& arguments() const { return *arguments_; }

  /// The argument's place in the stack, or -1 if the schema has none of this name.
  int32_t index(std::string_view name) const { return argument_index(op_->schema(), name); }
  /// Whether the argument exists and is not None or an undefined tensor.
  bool has(std::string_view name) const;
  const c10::IValue& operator[](std::string_view name) const;

  at::Tensor tensor(std::string_view name) const { return (*this)[name].toTensor(); }
  std::optional<at::Tensor> optional_tensor(std::string_view name) const;
  int64_t integer(std::string_view name) const { return (*this)[name].toInt(); }
  double number(std::string_view name) const { return (*this)[name].toScalar().toDouble(); }
  /// False if the argument is absent.
  bool flag(std::string_view name) const { return has(name) && (*this)[name].toBool(); }

  /// An integer or a list of them, as dimensions from 0 up to `rank`. Absent or empty means all.
  std::vector<int64_t> dims(std::string_view name, int64_t rank) const;

  /// Calls the same operator with some arguments replaced.
  Stack call_with(std::initializer_list<std::pair<std::string_view, c10::IValue>> changes) const;

 private:
  const c10::OperatorHandle* op_;
  const Stack* arguments_;
};

/// The overload of `op` that takes the same arguments and then its results, or the reverse.
std::optional<c10::OperatorHandle> out_variant(const c10::OperatorHandle& op);
std::optional<c10::OperatorHandle> functional_variant(const c10::OperatorHandle& op);

}  // namespace wholebatch::rules
