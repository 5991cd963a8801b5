#include "run/transfer.h"

#include <c10/core/StreamGuard.h>

#include <utility>

#include "aten/streams.h"

namespace wholebatch::run {

Transfer::Transfer(at::Tensor tensor, c10::function_ref<void(const at::Tensor&)> copy)
    : tensor_(std::move(tensor)) {
  if (tensor_.is_cpu()) {
    copy(tensor_);
    return;
  }
  const c10::Stream side = side_stream(tensor_.device());
  c10::Event ready(side.device_type());
  ready.record(current_stream(side.device()));
  ready.block(side);
  try {
    const c10::StreamGuard guard(side);
    copy(tensor_);
  } catch (...) {
    side.synchronize();  // A part of the copy may be under way.
    throw;
  }
  done_.emplace(side.device_type()).record(side);
}

Transfer::~Transfer() {
  try {
    finish();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the next call reports it again
  }
}

at::Tensor Transfer::finish() {
  if (const std::optional<c10::Event> done = std::exchange(done_, std::nullopt)) {
    done->block(current_stream(tensor_.device()));
  }
  return std::move(tensor_);
}

void await_transfers(at::Device device) { side_stream(device).synchronize(); }

}  // namespace wholebatch::run
