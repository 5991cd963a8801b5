#pragma once

#include <pybind11/pybind11.h>

#include <exception>

namespace c10d {
class ProcessGroup;
}

namespace wholebatch::python {

/// Null for None.
c10d::ProcessGroup* group_of(pybind11::handle group);

/// A Python exception as the one that other processes are told of. Null for None.
std::exception_ptr failure_of(pybind11::handle error);

void bind_distributed(pybind11::module_& module);

}  // namespace wholebatch::python
