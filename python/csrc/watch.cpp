#include "watch.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>

#include "watch/watcher.h"
#include "watch_objects.h"
#include "wholebatch/options.h"

namespace wholebatch::python {
namespace {

namespace py = pybind11;
using namespace py::literals;

/// Frames in files below these folders are not the user's. Guarded by the GIL, never destroyed.
struct Folders {
  /// Those of PyTorch and this package.
  std::vector<std::string> own;
  /// A line in one of these is named if the user has none on the stack.
  std::vector<std::string> installed;

  static Folders& get() {
    static Folders& folders = *new Folders;
    return folders;
  }
};

std::string locate() {
  if (PyGILState_GetThisThreadState() == nullptr) {
    return {};
  }
  const py::gil_scoped_acquire acquire;
  const py::error_scope pending;
  std::string fallback;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    Py_DECREF(code);  // The frame holds it.
    const char* name = PyUnicode_AsUTF8(code->co_filename);
    const std::string_view file = name == nullptr ? "?" : name;
    const auto is_in = [&](const std::string& folder) { return file.starts_with(folder); };
    const auto line = [&] {
      return std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(raw));
    };
    if (std::ranges::none_of(Folders::get().own, is_in)) {
      if (std::ranges::none_of(Folders::get().installed, is_in)) {
        return line();
      }
      fallback = fallback.empty() ? line() : fallback;
    }
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return fallback;
}

int64_t count_objects() {
  return py::handle(PySys_GetObject("getallocatedblocks"))().cast<int64_t>();
}

py::dict to_python(const watch::Growth& growth) {
  static constexpr std::array kKinds{"history", "tensors",   "swelling", "objects",
                                     "aliases", "unreached", "garbage",  "native"};
  py::list path;
  for (const void* object : growth.path) {
    auto* pointer = static_cast<PyObject*>(const_cast<void*>(object));
    path.append(py::handle(pointer == nullptr ? Py_None : pointer));
  }
  return py::dict("kind"_a = kKinds.at(static_cast<size_t>(growth.kind)), "path"_a = path,
                  "bytes_per_step"_a = growth.bytes_per_step, "device"_a = growth.device.str(),
                  "where"_a = growth.where, "is_open_ended"_a = growth.is_open_ended,
                  "has_grad_with_graph"_a = growth.has_grad_with_graph,
                  "steps_left"_a = growth.steps_left, "is_urgent"_a = growth.is_urgent);
}

py::object step(watch::Watcher& watcher, const std::vector<at::Tensor>& leaves, int64_t count,
                py::object roots) {
  for (const at::Tensor& leaf : leaves) {
    count += graph_uses(leaf);
  }
  PythonObjects objects(std::move(roots));
  const std::optional<watch::Verdict> verdict = watcher.step(count, objects);
  if (!verdict) {
    return py::none();
  }
  py::list growths;
  for (const watch::Growth& growth : verdict->growths) {
    growths.append(to_python(growth));
  }
  return py::dict("growths"_a = growths, "scale"_a = verdict->scale,
                  "is_review"_a = verdict->is_review,
                  "saw_shapes_vary"_a = verdict->saw_shapes_vary, "sizes"_a = verdict->sizes);
}

std::vector<std::array<int64_t, 4>> curve(const watch::Watcher& watcher) {
  std::vector<std::array<int64_t, 4>> samples;
  for (const watch::Sample& sample : watcher.curve()) {
    samples.push_back({sample.step, sample.host_bytes, sample.device_bytes, sample.other_bytes});
  }
  return samples;
}

}  // namespace

void bind_watch(py::module_& module) {
  py::class_<watch::Watcher>(module, "Watcher")
      .def(py::init([](std::vector<std::string> own, std::vector<std::string> installed) {
        Folders::get() = {std::move(own), std::move(installed)};
        return std::make_unique<watch::Watcher>(locate, count_objects);
      }))
      .def("step", step)
      .def("resume", &watch::Watcher::resume)
      .def("curve", curve);
  module.def("format_bytes", format_bytes);
}

}  // namespace wholebatch::python
