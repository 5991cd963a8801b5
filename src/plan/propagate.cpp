#include "plan/propagate.h"

#include <algorithm>
#include <limits>
#include <ranges>

namespace wholebatch::plan {
namespace {

bool is_view(const Signature& signature) { return signature.kind == Signature::Kind::View; }

int64_t gathered_bytes(const Graph& graph, const Signature& signature,
                       std::span<const ValueId> operands, Cut cut) {
  int64_t bytes = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Layout split = graph.value(operands[i]).split();
    if (split && !signature.operands[i].shape_only &&
        split != signature.rule.operand_layout(i, cut)) {
      bytes += graph.type(operands[i]).geometry.bytes();
    }
  }
  return bytes;
}

/// An opaque value ties its producer and its consumers to one cut, which recording chose.
bool touches_opaque(const Graph& graph, NodeId id) {
  const auto& results = graph.node(id).signature->results;
  return std::ranges::any_of(results, &Signature::Result::opaque) ||
         std::ranges::any_of(graph.operands(id), [&](ValueId v) { return graph.type(v).opaque; });
}

}  // namespace

Choice choose_cut(const Graph& graph, const Signature& signature,
                  std::span<const ValueId> operands) {
  Choice choice;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (size_t i = 0; i < operands.size(); ++i) {
    const Value& value = graph.value(operands[i]);
    if (graph.type(operands[i]).opaque) {
      return {signature.rule.cut_for_operand(i, value.split()), false};
    }
    bool followed = !value.batch[0] || signature.operands[i].shape_only;
    for (const Layout layout : value.batch) {
      if (const Cut cut = signature.rule.cut_for_operand(i, layout)) {
        followed = true;
        if (const int64_t bytes = gathered_bytes(graph, signature, operands, cut); bytes < least) {
          least = bytes;
          choice.cut = cut;
        }
      }
    }
    // A check has no result, so running it whole costs only its small operand.
    choice.lacks_rule |= !followed && !signature.results.empty();
  }
  if (is_view(signature)) {
    // A view does no work of its own, so it is split just as its base is.
    choice.cut = signature.rule.cut_for_operand(0, graph.value(operands[0]).split());
  }
  return choice;
}

Batch follow_batch(const Graph& graph, NodeId id, size_t result) {
  const Node& node = graph.node(id);
  const Rule& rule = node.signature->rule;
  Batch batch{rule.result_layout(result, node.cut), Layout{}};
  const auto note = [&](Layout layout) {
    if (layout && layout != batch[0] && !batch[1]) {
      batch[batch[0] ? 1 : 0] = layout;
    }
  };
  const auto operands = graph.operands(id);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (const Layout layout : graph.value(operands[i]).batch) {
      note(rule.result_layout(result, rule.cut_for_operand(i, layout)));
    }
  }
  for (size_t i = 0; i < operands.size() && node.lacks_rule && !node.cut && !batch[0]; ++i) {
    note(guess_batch(graph.type(operands[i]).geometry.sizes, graph.value(operands[i]).batch[0],
                     node.signature->results[result].geometry.sizes));
  }
  return batch;
}

Layout guess_batch(const Shape& operand, Layout batch, const Shape& result) {
  if (!batch || batch.dim >= std::ssize(result)) {
    return {};
  }
  const int64_t size = result[batch.dim];
  if (size == operand[batch.dim]) {
    return batch;
  }
  // Rows were taken or added, as by a slice: what is left is a batch of its own.
  Shape resized = operand;
  resized[batch.dim] = size;
  if (resized == result && size > 1 && size <= std::numeric_limits<int32_t>::max()) {
    return {batch.dim, static_cast<int32_t>(size), 1};
  }
  return {};
}

Subgraph::Subgraph(const Graph& graph, std::span<const ValueId> roots,
                   std::span<const NodeId> effects)
    : graph_(&graph),
      nodes_(effects.begin(), effects.end()),
      needed_(graph.value_count()),
      cuts_(graph.node_count()) {
  std::vector<ValueId> starts(roots.begin(), roots.end());
  for (const NodeId effect : effects) {
    std::ranges::copy(graph.operands(effect), std::back_inserter(starts));
  }
  graph.walk(starts, [&](ValueId id) {
    needed_[id] = true;
    if (graph.value(id).is_known) {
      leaves_.push_back(id);
    } else {
      nodes_.push_back(graph.value(id).node);
    }
    return true;
  });
  std::ranges::sort(leaves_);
  std::ranges::sort(nodes_);
  nodes_.erase(std::ranges::unique(nodes_).begin(), nodes_.end());
  for (const NodeId id : nodes_) {
    cuts_[id] = graph.node(id).cut;
  }
  push_forward();
  while (pull_backward()) {
    push_forward();
  }
}

Layout Subgraph::split(ValueId id) const {
  const Value& value = graph_->value(id);
  const Node& node = graph_->node(value.node);
  return value.is_known
             ? Layout{}
             : node.signature->rule.result_layout(id - node.first_result, cut(value.node));
}

int64_t Subgraph::most_rows() const {
  int64_t rows = 0;
  for (const NodeId id : nodes_) {
    rows = std::max<int64_t>(rows, cuts_[id].rows);
  }
  return rows;
}

// Masks, factories and expanded gradients have no batch input. They are made a micro-batch at a
// time because their consumers want them so. Returns whether any node changed.
bool Subgraph::pull_backward() {
  bool changed = false;
  std::vector<Layout> wanted(graph_->value_count());
  for (const NodeId id : std::views::reverse(nodes_)) {
    const Node& node = graph_->node(id);
    const Signature& signature = *node.signature;
    Cut cut = cuts_[id];
    if (!cut && !node.lacks_rule && !touches_opaque(*graph_, id)) {
      for (size_t r = 0; r < signature.results.size() && !cut; ++r) {
        cut = signature.rule.cut_for_result(r, wanted[node.first_result + r]);
      }
      if (cut && !is_view(signature)) {
        cuts_[id] = cut;
        changed = true;
      }
    }
    const auto operands = graph_->operands(id);
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!wanted[operands[i]] && !signature.operands[i].shape_only) {
        wanted[operands[i]] = signature.rule.operand_layout(i, cut);
      }
    }
  }
  return changed;
}

// Lets the other consumers of a value follow it once it has been split.
void Subgraph::push_forward() {
  for (const NodeId id : nodes_) {
    const Node& node = graph_->node(id);
    const Signature& signature = *node.signature;
    if (is_view(signature)) {
      cuts_[id] = {};
    } else if (node.lacks_rule || touches_opaque(*graph_, id)) {
      continue;
    }
    const auto operands = graph_->operands(id);
    for (size_t i = 0; i < operands.size() && !cuts_[id]; ++i) {
      if (!signature.operands[i].shape_only) {
        cuts_[id] = signature.rule.cut_for_operand(i, split(operands[i]));
      }
    }
  }
}

}  // namespace wholebatch::plan
