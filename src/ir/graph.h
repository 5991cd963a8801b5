#pragma once

// The recorded step: a graph without mutation, in program order. The batch is followed forward
// as nodes are added.
//
//   Graph graph;
//   ValueId x = graph.add_input(x_signature, Layout{.dim = 0, .rows = 64});
//   ValueId y = graph.node(graph.add(relu_signature, {{x}})).first_result;
//   graph.value(y).split();  // {0, 64, 1}

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/signature.h"

namespace wholebatch::ir {

using NodeId = int32_t;
using ValueId = int32_t;
inline constexpr int32_t kNone = -1;

/// Where a value came by the batch. Two layouts mean two batch axes, as in [B,B] logits.
using Batch = std::array<Layout, 2>;

struct Value {
  NodeId node = kNone;
  /// It is computed a micro-batch at a time, in `batch[0]`. A whole value can have a batch too:
  /// an input, or the result of an operator that ran whole. Splitting resumes from there.
  bool is_split = false;
  /// Its data exists, so nothing has to compute it.
  bool is_known = false;
  /// Known, but its data waits on disk.
  bool is_spilled = false;
  Batch batch{};

  Layout split() const { return is_split ? batch[0] : Layout{}; }
};

struct Node {
  const Signature* signature = nullptr;
  int32_t first_operand = 0;
  ValueId first_result = 0;
  Cut cut;
  /// It takes an operand whole because no factor of its rule holds that operand's batch.
  bool lacks_rule = false;
};

class Graph {
 public:
  ValueId add_input(const Signature& signature, Layout batch);
  NodeId add(const Signature& signature, std::span<const ValueId> operands);

  /// Declares that the one result of the newest node is whole, and where it has the batch.
  void set_batch(ValueId id, Layout batch);
  /// Cuts the graph at a value whose data exists, or joins it again.
  void set_known(ValueId id, bool known, bool spilled = false);

  int32_t node_count() const { return static_cast<int32_t>(nodes_.size()); }
  int32_t value_count() const { return static_cast<int32_t>(values_.size()); }
  const Node& node(NodeId id) const { return nodes_[id]; }
  const Value& value(ValueId id) const { return values_[id]; }
  const Signature& producer(ValueId id) const { return *node(value(id).node).signature; }
  const Signature::Result& type(ValueId id) const;
  std::span<const ValueId> operands(NodeId id) const;
  /// The value whose memory this one shows: the base of a view, or else itself.
  ValueId buffer(ValueId id) const;

  /// Whether the value selects among or compares split values. See Note [Ties].
  bool has_ties(ValueId id) const;

  /// Calls `enter(value)` once for each value that the roots depend on, and goes past those for
  /// which it returns true.
  template <class Enter>
  void walk(std::span<const ValueId> roots, Enter enter) const;

  /// An estimate of the host memory that recording, planning and running the graph take.
  int64_t bytes() const;

 private:
  std::deque<Node> nodes_;
  std::deque<Value> values_;
  std::vector<ValueId> operands_;
  std::unordered_set<const Signature*> seen_;
  std::vector<std::shared_ptr<const Signature>> signatures_;
};

template <class Enter>
void Graph::walk(std::span<const ValueId> roots, Enter enter) const {
  std::vector<bool> seen(values_.size());
  std::vector<ValueId> stack(roots.begin(), roots.end());
  while (!stack.empty()) {
    const ValueId id = stack.back();
    stack.pop_back();
    if (seen[id]) {
      continue;
    }
    seen[id] = true;
    if (enter(id) && !value(id).is_known) {
      const auto inputs = operands(value(id).node);
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (!producer(id).operands[i].shape_only) {
          stack.push_back(inputs[i]);
        }
      }
    }
  }
}

}  // namespace wholebatch::ir
