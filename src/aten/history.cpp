#include "aten/history.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <vector>

namespace wholebatch {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;

// Asking the tensor for its grad_fn would rebuild that of a view.
Edge edge_of(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta == nullptr ? Edge() : Edge(meta->grad_fn_, meta->output_nr_);
}

HistoryEdge identify(const Edge& edge) {
  return {edge.function.get(), edge.function->sequence_nr(), edge.input_nr};
}

/// Visits the nodes behind a tensor that are new to `seen`, nearest first, until `visit` says stop.
template <class Visit>
void walk(const at::Tensor& tensor, std::unordered_set<const void*>& seen, Visit visit) {
  const Edge root = edge_of(tensor);
  std::vector<const Node*> queue;
  const auto enqueue = [&](const Edge& edge) {
    if (edge.is_valid() && seen.insert(edge.function.get()).second) {
      queue.push_back(edge.function.get());
    }
  };
  enqueue(root);
  for (size_t i = 0; i < queue.size() && visit(*queue[i]); ++i) {
    std::ranges::for_each(queue[i]->next_edges(), enqueue);
  }
}

}  // namespace

std::optional<HistoryEdge> history_edge(const at::Tensor& tensor) {
  const Edge edge = edge_of(tensor);
  return edge.is_valid() ? std::optional(identify(edge)) : std::nullopt;
}

bool descends_from(const at::Tensor& tensor, const HistoryEdge& edge) {
  std::unordered_set<const void*> seen;
  bool found = false;
  walk(tensor, seen, [&](const Node& node) {
    found = std::ranges::any_of(node.next_edges(), [&](const Edge& next) {
      return next.is_valid() && identify(next) == edge;
    });
    return !found;
  });
  return found;
}

NodeBirth next_birth() { return {at::RecordFunction::currentThreadId(), next_sequence()}; }

std::optional<NodeBirth> running_birth() {
  const auto running = torch::autograd::get_current_node();
  const Node* node = running.get();
  // A write through a view gets this wrapper only after its operator has run.
  if (const auto* write = dynamic_cast<const torch::autograd::CopySlices*>(node);
      write != nullptr && write->fn) {
    node = write->fn.get();
  }
  return node != nullptr ? std::optional(NodeBirth{node->thread_id(), node->sequence_nr()})
                         : std::nullopt;
}

uint64_t next_sequence() { return at::sequence_number::peek(); }

int64_t count_history(const at::Tensor& tensor, uint64_t sequence,
                      std::unordered_set<const void*>& seen) {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  int64_t count = 0;
  walk(tensor, seen, [&](const Node& node) {
    count += node.sequence_nr() < sequence || node.thread_id() != thread ? 1 : 0;
    return true;
  });
  return count;
}

int64_t graph_uses(const at::Tensor& leaf) {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(leaf);
  return accumulator ? static_cast<int64_t>(accumulator.use_count()) - 1 : 0;
}

const at::Tensor* grad_of(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->grad_.defined() ? &meta->grad_ : nullptr;
}

std::optional<int> backward_pass() {
  const int id = torch::autograd::get_current_graph_task_id();
  return id < 0 ? std::nullopt : std::optional(id);
}

}  // namespace wholebatch
