#pragma once

// Keeping tensors equal of which each process has a replica. See wholebatch/distributed.h.

#include "dist/meetings.h"

namespace wholebatch::dist {

/// Where the buffer comes from in which small tensors travel together.
enum class Buffer : uint8_t {
  Scratch,
  Budgeted,  ///< It is also smaller.
};

void average_gradients(Meetings& meetings, const std::vector<at::Tensor>& parameters, double weight,
                       Buffer buffer);
void average_buffers(Meetings& meetings, const std::vector<at::Tensor>& buffers);
void broadcast(Meetings& meetings, const std::vector<at::Tensor>& tensors, Buffer buffer);

/// Those that are not the same on all processes. `topic` is what the caller is about to do.
std::vector<at::Tensor> find_unequal(Meetings& meetings, Topic topic,
                                     const std::vector<at::Tensor>& tensors);

}  // namespace wholebatch::dist
