#pragma once

// Which line of the user's code an operator belongs to. All of this needs the GIL.

#include <pybind11/pybind11.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace wholebatch::python {

class Lines {
 public:
  /// `is_library` takes a file's name. `backward` is the code that starts a backward pass.
  Lines(pybind11::object is_library, pybind11::object backward);

  /// The innermost line that is not a library's. In a backward pass, unless code of the user's is
  /// running inside that, the line that made the autograd node.
  const std::string& current();
  /// Call for each operator. It gives its line to the autograd nodes made since the last.
  void note_operator();

 private:
  struct Code {
    /// Held, so that its address is not used again.
    pybind11::object object;
    bool is_library = false;
    /// By the offset of an instruction.
    std::unordered_map<int, std::string> lines;
  };

  /// A thread's autograd nodes below `end`, from the end of the run before.
  struct Run {
    uint64_t end = 0;
    const std::string* line = nullptr;
  };

  Code& code_of(PyFrameObject* frame);
  /// Null if the running autograd node is older than the block, or if there is none.
  const std::string* forward_line() const;

  pybind11::object is_library_;
  pybind11::object backward_;
  std::unordered_map<PyObject*, Code> codes_;
  std::unordered_map<uint64_t, std::vector<Run>> runs_;
  std::string nowhere_ = "an autograd thread";
};

}  // namespace wholebatch::python
