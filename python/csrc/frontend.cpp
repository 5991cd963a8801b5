#include "frontend.h"

namespace wholebatch::python {

namespace py = pybind11;

PythonFrontend::PythonFrontend(const py::object& hooks)
    : push_mode_(hooks.attr("push_mode")),
      pop_mode_(hooks.attr("pop_mode")),
      warn_(hooks.attr("warn")),
      lines_(hooks.attr("is_library"), hooks.attr("backward_code")) {}

void PythonFrontend::intercept(const std::function<void()>& body) {
  push_mode_();
  try {
    body();
  } catch (...) {
    const py::error_scope pending;  // PyTorch may have left the error set.
    pop_mode_();
    throw;
  }
  pop_mode_();
}

void PythonFrontend::run_unlocked(const std::function<void()>& body) {
  std::optional<py::gil_scoped_release> release;
  if (PyGILState_Check() != 0) {
    release.emplace();
  }
  body();
}

void PythonFrontend::poll() {
  // Taking the GIL can mean a wait for another thread, so it is done seldom.
  constexpr std::chrono::milliseconds kInterval(50);
  if (const auto now = std::chrono::steady_clock::now(); now >= next_poll_) {
    next_poll_ = now + kInterval;
    poll_now();
  }
}

void PythonFrontend::poll_now() {
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
}

void PythonFrontend::rethrow_interrupt() {
  try {
    throw;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) {
      throw;
    }
  } catch (const std::exception&) {
    if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) {
      throw;
    }
    PyErr_Clear();
  }
}

void PythonFrontend::warn(const std::string& message) { warn_(message); }

}  // namespace wholebatch::python
