#include "distributed.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "dist/reducer.h"
#include "wholebatch/block.h"
#include "wholebatch/distributed.h"
#include "wholebatch/errors.h"

namespace wholebatch::python {

namespace py = pybind11;

c10d::ProcessGroup* group_of(py::handle group) { return group.cast<c10d::ProcessGroup*>(); }

std::exception_ptr failure_of(py::handle error) {
  if (error.is_none()) {
    return nullptr;
  }
  const py::module_ errors = py::module_::import("wholebatch._errors");
  const auto text = errors.attr("summary")(error).cast<std::string>();
  if (py::isinstance(error, errors.attr("BudgetError"))) {
    return std::make_exception_ptr(BudgetError(text, error.attr("needed_bytes").cast<int64_t>(),
                                               error.attr("budget_bytes").cast<int64_t>()));
  }
  return std::make_exception_ptr(std::runtime_error(text));
}

void bind_distributed(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<Shard>(module, "Shard")
      .def(py::init<at::Tensor, std::vector<int64_t>, int64_t, int64_t, std::string>());
  py::class_<dist::ReducerPause>(module, "ReducerPause")
      .def(py::init<std::shared_ptr<c10d::Reducer>>(), py::arg("reducer").none(false))
      .def("begin_backward", &dist::ReducerPause::begin_backward)
      .def("saw_gradient", &dist::ReducerPause::saw_gradient)
      .def("used_flags", &dist::ReducerPause::used_flags)
      .def("end", &dist::ReducerPause::end);
  module.def("average_gradients", distributed::average_gradients, unlocked);
  module.def("average_buffers", distributed::average_buffers, unlocked);
  module.def("broadcast", distributed::broadcast, unlocked);
  module.def("announce_failure", [](py::handle error, c10d::ProcessGroup& group) {
    const std::exception_ptr failure = failure_of(error);
    const py::gil_scoped_release release;
    distributed::announce_failure(failure, group);
  });
}

}  // namespace wholebatch::python
