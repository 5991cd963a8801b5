#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <string>
#include <vector>

#include "wholebatch/frontend.h"

namespace wholebatch::python {

class PythonFrontend final : public Frontend {
 public:
  /// `hooks` is a `wholebatch._modes.Hooks`.
  explicit PythonFrontend(const pybind11::object& hooks);

  void intercept(const std::function<void()>& body) override;
  void run_unlocked(const std::function<void()>& body) override;
  void poll() override;
  void poll_now() override;
  void rethrow_interrupt() override;
  std::string where() override;
  void warn(const std::string& message) override;

 private:
  pybind11::object push_mode_;
  pybind11::object pop_mode_;
  pybind11::object warn_;
  /// Frames in files below these folders are not the user's.
  std::vector<pybind11::str> library_folders_;
  std::chrono::steady_clock::time_point next_poll_;
};

}  // namespace wholebatch::python
