#pragma once

#include <pybind11/pybind11.h>

#include "run/recipe.h"

namespace wholebatch::python {

class PythonCompiler final : public run::Compiler {
 public:
  /// `compile` is `wholebatch._inductor.Compiler.compile`.
  explicit PythonCompiler(pybind11::object compile) : compile_(std::move(compile)) {}

  Function compile(std::shared_ptr<const run::Recipe> recipe) override;

 private:
  pybind11::object compile_;
};

}  // namespace wholebatch::python
