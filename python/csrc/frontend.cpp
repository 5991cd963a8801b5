#include "frontend.h"

#include <algorithm>

namespace wholebatch::python {

namespace py = pybind11;

PythonFrontend::PythonFrontend(const py::object& hooks)
    : push_mode_(hooks.attr("push_mode")),
      pop_mode_(hooks.attr("pop_mode")),
      warn_(hooks.attr("warn")) {
  for (const py::handle folder : hooks.attr("library_folders")) {
    library_folders_.push_back(folder.cast<py::str>());
  }
}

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
  const py::gil_scoped_release release;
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

std::string PythonFrontend::where() {
  const auto own = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  for (py::object held = own(PyThreadState_GetFrame(PyThreadState_Get())); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const py::object code = own(PyFrame_GetCode(frame));
    const py::handle file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
    const auto holds_file = [&](py::handle folder) {
      return PyUnicode_Tailmatch(file.ptr(), folder.ptr(), 0, PY_SSIZE_T_MAX, /*prefix*/ -1) == 1;
    };
    if (std::ranges::none_of(library_folders_, holds_file)) {
      // A file name need not be valid Unicode.
      return file.attr("encode")("utf-8", "replace").cast<std::string>() + ":" +
             std::to_string(PyFrame_GetLineNumber(frame));
    }
    held = own(PyFrame_GetBack(frame));
  }
  return "an autograd thread";
}

void PythonFrontend::warn(const std::string& message) { warn_(message); }

}  // namespace wholebatch::python
