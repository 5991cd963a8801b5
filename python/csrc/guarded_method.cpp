#include "guarded_method.h"

#include <optional>

namespace wholebatch::python {
namespace {

namespace py = pybind11;

/// A handler may raise any exception, so only persistence tells a fault from an interrupt.
constexpr int kMostAttempts = 100;

struct GuardedMethod {
  py::object method;
  py::object clean_up;
};

std::optional<py::error_already_set> attempt(const py::object& clean_up, py::handle self,
                                             py::handle error) {
  try {
    clean_up(self, error);
  } catch (const py::error_already_set& interruption) {
    return interruption;
  }
  return std::nullopt;
}

py::object call(const GuardedMethod& guarded, py::handle self, const py::args& args,
                const py::kwargs& kwargs) {
  try {
    return guarded.method(self, *args, **kwargs);
  } catch (const py::error_already_set& error) {
    py::error_already_set last = error;
    for (int i = 0; i < kMostAttempts; ++i) {
      const auto interruption = attempt(guarded.clean_up, self, error.value());
      if (!interruption) {
        break;
      }
      last = *interruption;
    }
    throw py::error_already_set(last);
  }
}

py::object bind(const py::object& guarded, py::handle self, py::handle /*owner*/) {
  return self.is_none()
             ? guarded
             : py::reinterpret_steal<py::object>(PyMethod_New(guarded.ptr(), self.ptr()));
}

}  // namespace

void bind_guarded_method(py::module_& module) {
  py::class_<GuardedMethod>(module, "GuardedMethod", py::dynamic_attr())
      .def(py::init<py::object, py::object>())
      .def("__call__", call)
      .def("__get__", bind, py::arg("instance"), py::arg("owner") = py::none());
}

}  // namespace wholebatch::python
