#pragma once

// The part of DistributedDataParallel that sends gradients while `backward` runs.

#include <ATen/core/Tensor.h>

#include <memory>

namespace c10d {
class Reducer;
}

namespace wholebatch::dist {

/// Until `end`, a reducer's hooks send nothing and learn nothing of the graph. Gradients have no
/// data yet when they run in a block.
class ReducerPause {
 public:
  explicit ReducerPause(std::shared_ptr<c10d::Reducer> reducer);
  ReducerPause(const ReducerPause&) = delete;
  ReducerPause& operator=(const ReducerPause&) = delete;
  ~ReducerPause() { end(); }

  /// Call before a backward pass. Whether other code has told the reducer to expect one.
  bool begin_backward();
  /// Whether a gradient of its parameters has been accumulated since.
  bool saw_gradient() const;
  /// Its flags of the parameters that were used since they were last averaged. May be undefined.
  at::Tensor used_flags() const;
  /// It may be repeated.
  void end();

 private:
  std::shared_ptr<c10d::Reducer> reducer_;
  bool was_static_;
  bool had_seen_gradient_;
  int64_t backward_calls_;
};

}  // namespace wholebatch::dist
