#pragma once

// Note [Transfers]
// A copy between the host and an accelerator runs on a side stream, beside the kernels. It starts
// once the work that was queued before it is done, and kernels wait for it only when it is
// finished. The host waits for neither. Until then the transfer holds the device's tensor, so the
// allocator cannot hand that memory out early.
//
// A sweep has at most two under way: the next micro-batch that it will fetch or upload, and the
// last that it has spilled. The planner leaves room for both.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/util/FunctionRef.h>

#include <optional>

namespace wholebatch::run {

class Transfer {
 public:
  /// `copy` fills `tensor`, or reads it. On a CPU it just runs.
  Transfer(at::Tensor tensor, c10::function_ref<void(const at::Tensor&)> copy);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer();

  /// The tensor, which kernels may use from now on.
  at::Tensor finish();

 private:
  at::Tensor tensor_;
  std::optional<c10::Event> done_;
};

/// Has the host wait for all transfers that this thread has started.
void await_transfers(at::Device device);

}  // namespace wholebatch::run
