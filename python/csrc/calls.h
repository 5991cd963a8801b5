#pragma once

// Between Python's view of an operator call and the dispatcher's.

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>

namespace wholebatch::python {

/// `overload` is a `torch._ops.OpOverload`.
c10::OperatorHandle operator_of(pybind11::handle overload);

torch::jit::Stack to_stack(const c10::FunctionSchema& schema, const pybind11::tuple& args,
                           pybind11::handle kwargs);

/// None, the one return, or a tuple of them.
pybind11::object to_python(torch::jit::Stack returns);

}  // namespace wholebatch::python
