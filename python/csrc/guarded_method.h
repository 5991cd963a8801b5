#pragma once

// A method whose clean-up Ctrl-C cannot skip.
//
// Python runs signal handlers between any two steps of Python code, even before a function's first
// `try`, and never in C. `GuardedMethod(method, clean_up)` calls `method`. If that raises, it calls
// `clean_up(self, error)`, again and again if that is interrupted too, and raises the last error.

#include <pybind11/pybind11.h>

namespace wholebatch::python {

void bind_guarded_method(pybind11::module_& module);

}  // namespace wholebatch::python
