#include "calls.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include <unordered_map>

namespace wholebatch::python {

namespace py = pybind11;

c10::OperatorHandle operator_of(py::handle overload) {
  // Guarded by the GIL. It holds only operators that are never unregistered.
  static auto& known = *new std::unordered_map<PyObject*, c10::OperatorHandle>;
  if (const auto found = known.find(overload.ptr()); found != known.end()) {
    return found->second;
  }
  const py::object schema = overload.attr("_schema");
  const auto name = schema.attr("name").cast<std::string>();
  const auto overload_name = schema.attr("overload_name").cast<std::string>();
  c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload_name.c_str());
  if (name.starts_with("aten::") || name.starts_with("wholebatch::")) {
    known.emplace(overload.inc_ref().ptr(), op);
  }
  return op;
}

torch::jit::Stack to_stack(const c10::FunctionSchema& schema, const py::tuple& args,
                           py::handle kwargs) {
  const torch::jit::ToIValueAllowNumbersAsTensors allow_numbers(true);
  torch::jit::Stack stack;
  stack.reserve(schema.arguments().size());
  for (const c10::Argument& argument : schema.arguments()) {
    PyObject* given = nullptr;
    if (stack.size() < args.size()) {
      given = PyTuple_GET_ITEM(args.ptr(), stack.size());
    } else if (!kwargs.is_none() && PyDict_GET_SIZE(kwargs.ptr()) > 0) {
      given = PyDict_GetItemString(kwargs.ptr(), argument.name().c_str());
    }
    stack.push_back(given != nullptr
                        ? torch::jit::toIValue(given, argument.real_type(), argument.N())
                        : argument.default_value().value_or(c10::IValue()));
  }
  return stack;
}

py::object to_python(torch::jit::Stack returns) {
  return torch::jit::createPyObjectForStack(std::move(returns));
}

}  // namespace wholebatch::python
