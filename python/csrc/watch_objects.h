#pragma once

#include <pybind11/pybind11.h>

#include "watch/search.h"

namespace wholebatch::python {

/// Python's heap, walked as the garbage collector walks it.
///
/// A census borrows its objects. So from a walk until the next one, or until this is destroyed, the
/// collector is off and no Python code may run.
class PythonObjects final : public watch::Objects {
 public:
  /// `roots()` returns the user's namespaces and all others, each as a dict of dicts by name.
  explicit PythonObjects(pybind11::object roots) : roots_(std::move(roots)) {}
  ~PythonObjects() override { resume_collector(); }

  void walk(watch::CensusTaker& taker, bool goes_far) override;
  void collect_garbage() override;

 private:
  void resume_collector();

  pybind11::object roots_;
  pybind11::tuple namespaces_;
  bool has_paused_collector_ = false;
};

}  // namespace wholebatch::python
