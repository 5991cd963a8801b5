#pragma once

// Reading autograd's graph. None of this sends an operator or changes a tensor.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <unordered_set>

namespace wholebatch {

/// One output of one autograd node. It can be compared after the node has gone.
struct HistoryEdge {
  const void* node;
  uint64_t sequence;
  uint32_t output;

  bool operator==(const HistoryEdge&) const = default;
};

/// Where the tensor came from, if it has a `grad_fn`.
std::optional<HistoryEdge> history_edge(const at::Tensor& tensor);
/// Whether the tensor was computed from that edge.
bool descends_from(const at::Tensor& tensor, const HistoryEdge& edge);

/// When an autograd node was made: each thread numbers its own.
struct NodeBirth {
  uint64_t thread;
  uint64_t sequence;
};

/// Of the next node that this thread makes.
NodeBirth next_birth();
/// Of the node that this thread is running in a backward pass, if any.
std::optional<NodeBirth> running_birth();

/// The sequence number of the next node that this thread makes.
uint64_t next_sequence();
/// Adds the nodes behind a tensor to `seen`. Returns how many were new to it, not counting those
/// that this thread made from `sequence` on.
int64_t count_history(const at::Tensor& tensor, uint64_t sequence,
                      std::unordered_set<const void*>& seen);

/// How many edges of live graphs end at this leaf.
int64_t graph_uses(const at::Tensor& leaf);
/// The tensor's `.grad`, or null.
const at::Tensor* grad_of(const at::Tensor& tensor);
/// Identifies the backward pass that this thread is running, if any.
std::optional<int> backward_pass();

}  // namespace wholebatch
