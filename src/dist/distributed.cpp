#include "wholebatch/distributed.h"

#include <ATen/core/grad_mode.h>

#include "dist/replicas.h"

namespace wholebatch::distributed {
namespace {

using dist::Buffer;
using dist::Meetings;

void hold_meetings(c10d::ProcessGroup& group, const std::function<void(Meetings&)>& body) {
  const at::NoGradGuard no_grad;
  Meetings meetings(group, nullptr);
  meetings.announcing([&] { body(meetings); });
}

}  // namespace

void average_gradients(const std::vector<at::Tensor>& parameters, double weight,
                       c10d::ProcessGroup& group) {
  hold_meetings(group, [&](Meetings& meetings) {
    dist::average_gradients(meetings, parameters, weight, Buffer::Scratch);
  });
}

void average_buffers(const std::vector<at::Tensor>& buffers, c10d::ProcessGroup& group) {
  hold_meetings(group, [&](Meetings& meetings) { dist::average_buffers(meetings, buffers); });
}

void broadcast(const std::vector<at::Tensor>& tensors, c10d::ProcessGroup& group) {
  hold_meetings(group,
                [&](Meetings& meetings) { dist::broadcast(meetings, tensors, Buffer::Scratch); });
}

void announce_failure(const std::exception_ptr& failure, c10d::ProcessGroup& group) {
  Meetings(group, nullptr).announce(failure);
}

}  // namespace wholebatch::distributed
