#pragma once

#include <pybind11/pybind11.h>

namespace wholebatch::python {

/// Users' rules, and what the rule checker needs to know of the table.
void bind_rules(pybind11::module_& module);

}  // namespace wholebatch::python
