#include "dist/reducer.h"

#include <torch/csrc/distributed/c10d/reducer.hpp>

namespace wholebatch::dist {
namespace {

/// Never made. It only names the members that the reducer leaves to derived classes.
struct Members : c10d::Reducer {
  static constexpr auto kExpectsBackward = &Members::expect_autograd_hooks_;
  static constexpr auto kSawGradient = &Members::first_autograd_hook_called_;
  static constexpr auto kBackwardCalls = &Members::num_bwd_calls_;
  static constexpr auto kIsStatic = &Members::static_graph_;
  static constexpr auto kUsedFlags = &Members::local_used_map_;
};

}  // namespace

ReducerPause::ReducerPause(std::shared_ptr<c10d::Reducer> reducer)
    : reducer_(std::move(reducer)),
      was_static_(std::exchange(*reducer_.*Members::kIsStatic, false)),
      had_seen_gradient_(*reducer_.*Members::kSawGradient),
      backward_calls_(*reducer_.*Members::kBackwardCalls) {
  begin_backward();
}

bool ReducerPause::begin_backward() {
  if (!reducer_) {
    return false;
  }
  *reducer_.*Members::kSawGradient = false;
  return std::exchange(*reducer_.*Members::kExpectsBackward, false);
}

bool ReducerPause::saw_gradient() const { return reducer_ && *reducer_.*Members::kSawGradient; }

at::Tensor ReducerPause::used_flags() const {
  return reducer_ && !was_static_ ? *reducer_.*Members::kUsedFlags : at::Tensor();
}

void ReducerPause::end() {
  if (const auto reducer = std::move(reducer_)) {
    *reducer.*Members::kExpectsBackward = false;
    *reducer.*Members::kIsStatic = was_static_;
    *reducer.*Members::kSawGradient = had_seen_gradient_;
    *reducer.*Members::kBackwardCalls = backward_calls_;
  }
}

}  // namespace wholebatch::dist
