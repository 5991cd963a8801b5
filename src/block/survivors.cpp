#include "block/survivors.h"

#include <unordered_set>

namespace wholebatch {
namespace {

using record::Tracked;

constexpr int64_t kShareOfBudget = 8;

int64_t pending_bytes(const Tracked* tracked) {
  int64_t bytes = 0;
  for (const record::Segment& segment : tracked->segments) {
    bytes += segment.span.size();
  }
  return bytes;
}

template <class Test>
bool any_value(const Tracked& tracked, Test test) {
  return std::ranges::any_of(tracked.segments, test, &record::Segment::value);
}

bool has_batch(const Tracked& tracked, const record::Trace& trace) {
  return any_value(tracked, [&](ir::ValueId id) { return static_cast<bool>(trace.batch(id)); });
}

bool is_opaque(const Tracked& tracked, const ir::Graph& graph) {
  return any_value(tracked, [&](ir::ValueId id) { return graph.type(id).opaque; });
}

/// Whether it is a sharded weight in its whole form, which autograd holds as a leaf.
bool is_remote(const Tracked& tracked, const ir::Graph& graph) {
  return any_value(tracked, [&](ir::ValueId id) { return graph.producer(id).is_remote; });
}

/// For each value, whether computing it would take other processes' shards.
std::vector<bool> find_remote_needs(const ir::Graph& graph) {
  std::vector<bool> needs(graph.value_count());
  for (ir::ValueId id = 0; id < graph.value_count(); ++id) {
    const auto operands = graph.operands(graph.value(id).node);
    needs[id] = !graph.value(id).is_known &&
                (graph.producer(id).is_remote ||
                 std::ranges::any_of(operands, [&](ir::ValueId other) { return needs[other]; }));
  }
  return needs;
}

}  // namespace

Survivors find_survivors(record::Storages& storages, const record::Trace& trace,
                         const record::Journal& journal, const std::vector<at::Tensor>& kept,
                         int64_t budget) {
  const std::vector<Tracked*> live = storages.live();
  std::unordered_set<const Tracked*> named;
  const auto name = [&](const at::Tensor& tensor) {
    named.insert(tensor.defined() ? storages.find(tensor) : nullptr);
  };
  std::ranges::for_each(kept, name);
  std::ranges::for_each(journal.gradients(), name);
  std::ranges::for_each(journal.rebound(), name);
  for (const Tracked* tracked : live) {
    name(record::grad_of(tracked->tensor.lock()));  // As `retain_grad` leaves it.
  }

  Survivors survivors;
  for (Tracked* tracked : live) {
    if (tracked->segments.empty() || is_opaque(*tracked, trace.graph())) {
      continue;
    }
    if (tracked->birth == Tracked::Birth::Before || named.contains(tracked)) {
      survivors.required.push_back(tracked);
    } else if (has_batch(*tracked, trace)) {
      survivors.optional.push_back(tracked);
    } else if (!is_remote(*tracked, trace.graph())) {
      (pending_bytes(tracked) > budget / kShareOfBudget ? survivors.large : survivors.required)
          .push_back(tracked);
    }
  }
  std::ranges::stable_sort(survivors.optional, {}, pending_bytes);
  int64_t bytes = 0;
  std::erase_if(survivors.optional, [&](const Tracked* tracked) {
    bytes += pending_bytes(tracked);
    return bytes > budget / kShareOfBudget;
  });
  return survivors;
}

Survivors::Group find_constants(record::Storages& storages, const record::Trace& trace) {
  Survivors::Group constants = storages.live();
  const std::vector<bool> needs_others = find_remote_needs(trace.graph());
  std::erase_if(constants, [&](const Tracked* tracked) {
    return tracked->segments.empty() || tracked->birth == Tracked::Birth::Before ||
           has_batch(*tracked, trace) || is_opaque(*tracked, trace.graph()) ||
           any_value(*tracked, [&](ir::ValueId id) {
             return trace.descent(id) == record::Descent::Data || needs_others[id];
           });
  });
  return constants;
}

std::vector<ir::ValueId> values_of(const Survivors::Group& group) {
  std::vector<ir::ValueId> values;
  for (const Tracked* tracked : group) {
    std::ranges::transform(tracked->segments, std::back_inserter(values), &record::Segment::value);
  }
  return values;
}

}  // namespace wholebatch
