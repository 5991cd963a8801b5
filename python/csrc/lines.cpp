#include "lines.h"

#include <algorithm>

#include "aten/history.h"

namespace wholebatch::python {

namespace py = pybind11;

namespace {

template <class Object>
py::object own(Object* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

std::string describe(py::handle code, PyFrameObject* frame) {
  // A file name need not be valid Unicode.
  return code.attr("co_filename").attr("encode")("utf-8", "replace").cast<std::string>() + ":" +
         std::to_string(PyFrame_GetLineNumber(frame));
}

}  // namespace

Lines::Lines(py::object is_library, py::object backward)
    : is_library_(std::move(is_library)), backward_(std::move(backward)) {
  const NodeBirth next = next_birth();
  runs_[next.thread].push_back({next.sequence, nullptr});
}

Lines::Code& Lines::code_of(PyFrameObject* frame) {
  const py::object code = own(PyFrame_GetCode(frame));
  if (const auto found = codes_.find(code.ptr()); found != codes_.end()) {
    return found->second;
  }
  const bool is_library = py::bool_(is_library_(code.attr("co_filename")));
  return codes_.emplace(code.ptr(), Code{code, is_library, {}}).first->second;
}

const std::string& Lines::current() {
  for (py::object held = own(PyThreadState_GetFrame(PyThreadState_Get())); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    Code& code = code_of(frame);
    if (!code.is_library) {
      std::string& line = code.lines[PyFrame_GetLasti(frame)];
      if (line.empty()) {
        line = describe(code.object, frame);
      }
      return line;
    }
    if (const std::string* line = code.object.is(backward_) ? forward_line() : nullptr) {
      return *line;
    }
    held = own(PyFrame_GetBack(frame));
  }
  const std::string* line = forward_line();  // A device's backward pass has a thread of its own.
  return line != nullptr ? *line : nowhere_;
}

void Lines::note_operator() {
  const NodeBirth next = next_birth();
  std::vector<Run>& runs = runs_[next.thread];
  if (!runs.empty() && runs.back().end == next.sequence) {
    return;
  }
  if (const std::string* line = &current(); runs.empty() || runs.back().line != line) {
    runs.push_back({next.sequence, line});
  } else {
    runs.back().end = next.sequence;
  }
}

const std::string* Lines::forward_line() const {
  const std::optional<NodeBirth> birth = running_birth();
  const auto runs = birth ? runs_.find(birth->thread) : runs_.end();
  if (!birth || runs == runs_.end()) {
    return nullptr;
  }
  const auto run = std::ranges::upper_bound(runs->second, birth->sequence, {}, &Run::end);
  return run != runs->second.end() ? run->line : nullptr;
}

}  // namespace wholebatch::python
