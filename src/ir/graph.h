#pragma once

// A step as a graph without mutation, in program order. It says what is computed, and nothing of
// how: that is for the passes and the planner.
//
//   Graph graph;
//   ValueId x = graph.add_leaf(x_signature);
//   graph.mark(x, {Layout{.dim = 0, .rows = 64}});
//   graph.roots = {graph.node(graph.add(relu_signature, {{x}})).first_result};

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <ranges>
#include <span>
#include <unordered_map>
#include <vector>

#include "ir/signature.h"

namespace wholebatch::ir {

using NodeId = int32_t;
using ValueId = int32_t;
inline constexpr int32_t kNone = -1;

/// Where an axis lies in a value. It can do so twice, as in [B,B] logits.
using Mark = std::array<Layout, 2>;
using Marks = std::map<ValueId, Mark>;

/// The nodes that a node stands for, in the graph that the front end gave to the planner. The first
/// gives it its line in the user's code, or a leaf its data. Together they give it its scalars.
using Sources = std::array<NodeId, 2>;
inline constexpr Sources kNoSources{kNone, kNone};

struct Value {
  NodeId node = kNone;
  /// Which of the signature's results gives its type.
  int32_t result = 0;
  /// Its data exists, so nothing has to compute it.
  bool is_known = false;
  /// Known, but its data waits on disk.
  bool is_spilled = false;
  /// It is known and comes from the batch, unlike a weight. Only reports ask.
  bool is_data = false;
};

struct Node {
  enum class Kind : uint8_t {
    Call,
    Leaf,  ///< One known value.
    Stub,  ///< One value of which only the shape is read.
  };

  const Signature* signature = nullptr;
  int32_t first_operand = 0;
  ValueId first_result = 0;
  Sources sources = kNoSources;
  Kind kind = Kind::Call;

  bool is_view() const { return kind == Kind::Call && signature->kind == Signature::Kind::View; }
};

class Graph {
 public:
  /// A value with the type of one of the signature's results.
  ValueId add_leaf(const Signature& signature, int32_t result = 0, Sources sources = kNoSources);
  ValueId add_stub(const Signature& signature, int32_t result = 0);
  NodeId add(const Signature& signature, std::span<const ValueId> operands,
             Sources sources = kNoSources);

  /// Names the batch in a value, whatever its operands say.
  void mark(ValueId id, Mark mark) { marks_[id] = mark; }
  const Marks& marks() const { return marks_; }
  /// Makes each node its own source.
  void number_sources();

  int32_t node_count() const { return static_cast<int32_t>(nodes_.size()); }
  int32_t value_count() const { return static_cast<int32_t>(values_.size()); }
  auto nodes() const { return std::views::iota(0, node_count()); }
  const Node& node(NodeId id) const { return nodes_[id]; }
  const Value& value(ValueId id) const { return values_[id]; }
  Value& value(ValueId id) { return values_[id]; }
  const Signature& producer(ValueId id) const { return *node(value(id).node).signature; }
  const Signature::Result& type(ValueId id) const { return producer(id).results[value(id).result]; }
  int64_t bytes(ValueId id) const { return type(id).geometry.bytes(); }
  std::span<const ValueId> operands(NodeId id) const;
  std::ranges::iota_view<ValueId, ValueId> results(NodeId id) const;
  /// The value whose memory this one shows: the base of a view, or else itself.
  ValueId buffer(ValueId id) const;

  /// Calls `use(index, value)` for each operand whose data the node reads.
  template <class Use>
  void for_inputs(NodeId id, Use use) const;
  /// Calls `enter(value)` once for each value that `starts` depend on, and goes past those for
  /// which it returns true.
  template <class Enter>
  void walk(std::span<const ValueId> starts, Enter enter) const;

  /// The host memory that the graph itself takes.
  int64_t own_bytes() const;

  /// What is to be computed. Nodes that have no result run too.
  std::vector<ValueId> roots;

 private:
  NodeId add_node(const Signature& signature, Node::Kind kind, Sources sources);

  std::deque<Node> nodes_;
  std::deque<Value> values_;
  std::vector<ValueId> operands_;
  Marks marks_;
  std::unordered_map<const Signature*, std::shared_ptr<const Signature>> signatures_;
};

template <class Use>
void Graph::for_inputs(NodeId id, Use use) const {
  const auto values = operands(id);
  for (size_t index = 0; index < values.size(); ++index) {
    if (!node(id).signature->operands[index].shape_only) {
      use(index, values[index]);
    }
  }
}

template <class Enter>
void Graph::walk(std::span<const ValueId> starts, Enter enter) const {
  std::vector<bool> seen(values_.size());
  std::vector<ValueId> stack(starts.begin(), starts.end());
  while (!stack.empty()) {
    const ValueId id = stack.back();
    stack.pop_back();
    if (seen[id]) {
      continue;
    }
    seen[id] = true;
    if (enter(id) && !value(id).is_known) {
      for_inputs(value(id).node, [&](size_t, ValueId operand) { stack.push_back(operand); });
    }
  }
}

}  // namespace wholebatch::ir
