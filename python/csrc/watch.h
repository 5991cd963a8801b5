#pragma once

#include <pybind11/pybind11.h>

namespace wholebatch::python {

/// The leak finder.
void bind_watch(pybind11::module_& module);

}  // namespace wholebatch::python
