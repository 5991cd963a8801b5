#include "ir/graph.h"

#include <algorithm>
#include <atomic>

#include "plan/propagate.h"

namespace wholebatch::ir {
namespace {

uint64_t next_signature_id() {
  static std::atomic<uint64_t> next{0};
  return next++;
}

}  // namespace

Signature::Signature() : id(next_signature_id()) {}

ValueId Graph::add_input(const Signature& signature, Layout batch) {
  const ValueId id = node(add(signature, {})).first_result;
  values_[id].is_known = true;
  values_[id].batch[0] = batch;
  return id;
}

NodeId Graph::add(const Signature& signature, std::span<const ValueId> operands) {
  if (seen_.insert(&signature).second) {
    signatures_.push_back(signature.shared_from_this());
  }
  const NodeId id = node_count();
  const plan::Choice choice = plan::choose_cut(*this, signature, operands);
  nodes_.push_back({&signature, static_cast<int32_t>(operands_.size()), value_count(), choice.cut,
                    choice.lacks_rule});
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  for (size_t result = 0; result < signature.results.size(); ++result) {
    values_.push_back(
        {.node = id,
         .is_split = static_cast<bool>(signature.rule.result_layout(result, choice.cut)),
         .batch = plan::follow_batch(*this, id, result)});
  }
  return id;
}

void Graph::set_batch(ValueId id, Layout batch) {
  values_[id].is_split = false;
  values_[id].batch = {batch, Layout{}};
  nodes_[values_[id].node].cut = {};
}

void Graph::set_known(ValueId id, bool known, bool spilled) {
  values_[id].is_known = known;
  values_[id].is_spilled = spilled;
}

const Signature::Result& Graph::type(ValueId id) const {
  return producer(id).results[id - node(value(id).node).first_result];
}

std::span<const ValueId> Graph::operands(NodeId id) const {
  return std::span(operands_).subspan(node(id).first_operand, node(id).signature->operands.size());
}

ValueId Graph::buffer(ValueId id) const {
  while (producer(id).kind == Signature::Kind::View) {
    id = operands(value(id).node)[0];
  }
  return id;
}

bool Graph::has_ties(ValueId id) const {
  id = buffer(id);
  return type(id).has_ties && std::ranges::any_of(operands(value(id).node), [&](ValueId operand) {
           return value(operand).is_split;
         });
}

int64_t Graph::bytes() const {
  // From the resident set of long unrolled loops: a node's share of the plans, of the executor's
  // state and of the front end's own graph. For a short step that is lost in the heap's slack.
  constexpr int64_t kSurroundingBytes = 950;
  constexpr int64_t kShortStep = 2048;
  return static_cast<int64_t>(nodes_.size() * sizeof(Node) + values_.size() * sizeof(Value) +
                              operands_.capacity() * sizeof(ValueId)) +
         kSurroundingBytes * std::max<int64_t>(0, node_count() - kShortStep);
}

}  // namespace wholebatch::ir
