#pragma once

// For processes that each run their own tasks, in blocks of their own or in none.
//
//   distributed::broadcast(model->parameters(), *group);
//   ...                   // Each process computes the mean gradient of its tasks.
//   distributed::average_gradients(model->parameters(), tasks.size(), *group);
//
// Every process of the group must make the same call, on tensors of the same shapes. If one does
// not, or has a bad argument, all throw and no tensor changes. Results are the same bits on each.
// To join the processes' rows into one batch instead, see `Options::batch_across`.

#include <ATen/core/Tensor.h>

#include <exception>
#include <vector>

#include "wholebatch/export.h"

namespace c10d {
class ProcessGroup;
}

namespace wholebatch::distributed {

/// Replaces each gradient by the mean over the processes, in which this one counts `weight` times.
/// A missing gradient counts as zero, and stays missing only if it is so everywhere.
WHOLEBATCH_API void average_gradients(const std::vector<at::Tensor>& parameters, double weight,
                                      c10d::ProcessGroup& group);

/// Replaces floating-point tensors by their means, and others by their maxima. Those that are equal
/// everywhere keep their bits.
WHOLEBATCH_API void average_buffers(const std::vector<at::Tensor>& buffers,
                                    c10d::ProcessGroup& group);

/// Gives the tensors the values that they have on the group's rank 0.
WHOLEBATCH_API void broadcast(const std::vector<at::Tensor>& tensors, c10d::ProcessGroup& group);

/// Takes the place of one of these calls on a process that cannot make it. The others then throw.
WHOLEBATCH_API void announce_failure(const std::exception_ptr& failure, c10d::ProcessGroup& group);

}  // namespace wholebatch::distributed
