#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <string>

#include "lines.h"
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
  std::string where() override { return lines_.current(); }
  void warn(const std::string& message) override;

  Lines& lines() { return lines_; }

 private:
  pybind11::object push_mode_;
  pybind11::object pop_mode_;
  pybind11::object warn_;
  Lines lines_;
  std::chrono::steady_clock::time_point next_poll_;
};

}  // namespace wholebatch::python
