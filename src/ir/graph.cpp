#include "ir/graph.h"

#include <atomic>

namespace wholebatch::ir {
namespace {

uint64_t next_signature_id() {
  static std::atomic<uint64_t> next{0};
  return next++;
}

}  // namespace

Signature::Signature() : id(next_signature_id()) {}

NodeId Graph::add_node(const Signature& signature, Node::Kind kind, Sources sources) {
  if (const auto [entry, is_new] = signatures_.try_emplace(&signature); is_new) {
    entry->second = signature.shared_from_this();
  }
  nodes_.push_back(
      {&signature, static_cast<int32_t>(operands_.size()), value_count(), sources, kind});
  return node_count() - 1;
}

ValueId Graph::add_leaf(const Signature& signature, int32_t result, Sources sources) {
  values_.push_back({add_node(signature, Node::Kind::Leaf, sources), result, /*is_known=*/true});
  return value_count() - 1;
}

ValueId Graph::add_stub(const Signature& signature, int32_t result) {
  values_.push_back({add_node(signature, Node::Kind::Stub, kNoSources), result});
  return value_count() - 1;
}

NodeId Graph::add(const Signature& signature, std::span<const ValueId> operands, Sources sources) {
  const NodeId id = add_node(signature, Node::Kind::Call, sources);
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  for (int32_t result = 0; result < std::ssize(signature.results); ++result) {
    values_.push_back({id, result});
  }
  return id;
}

void Graph::number_sources() {
  for (const NodeId id : nodes()) {
    nodes_[id].sources = {id, kNone};
  }
}

std::span<const ValueId> Graph::operands(NodeId id) const {
  const Node& of = node(id);
  const size_t count = of.kind == Node::Kind::Call ? of.signature->operands.size() : 0;
  return std::span(operands_).subspan(of.first_operand, count);
}

std::ranges::iota_view<ValueId, ValueId> Graph::results(NodeId id) const {
  const Node& of = node(id);
  const size_t count = of.kind == Node::Kind::Call ? of.signature->results.size() : 1;
  return {of.first_result, of.first_result + static_cast<ValueId>(count)};
}

ValueId Graph::buffer(ValueId id) const {
  while (node(value(id).node).is_view()) {
    id = operands(value(id).node)[0];
  }
  return id;
}

int64_t Graph::own_bytes() const {
  constexpr size_t kEntryBytes = 80;
  return static_cast<int64_t>(nodes_.size() * sizeof(Node) + values_.size() * sizeof(Value) +
                              operands_.capacity() * sizeof(ValueId) +
                              (marks_.size() + signatures_.size()) * kEntryBytes);
}

}  // namespace wholebatch::ir
