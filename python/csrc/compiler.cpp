#include "compiler.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace wholebatch::python {

namespace py = pybind11;

run::Compiler::Function PythonCompiler::compile(std::shared_ptr<const run::Recipe> recipe) {
  const py::gil_scoped_acquire acquire;
  py::list inputs;
  for (const auto& [geometry, element] : recipe->inputs) {
    inputs.append(py::make_tuple(geometry.sizes, geometry.strides, element.dtype, element.device));
  }
  const py::cpp_function replay(
      [recipe](std::vector<at::Tensor> values) { return recipe->replay(std::move(values)); });
  py::object compiled = compile_(replay, inputs);
  if (compiled.is_none()) {
    return {};
  }
  // It is cached for good, and copies of the function must not need the GIL.
  return [function = compiled.release()](const std::vector<at::Tensor>& values) {
    const py::gil_scoped_acquire calling;
    return function(*py::cast(values)).cast<std::vector<at::Tensor>>();
  };
}

}  // namespace wholebatch::python
