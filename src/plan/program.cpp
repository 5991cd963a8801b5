#include "plan/program.h"

#include <algorithm>
#include <unordered_set>

namespace wholebatch::plan {
namespace {

constexpr int64_t kAlignment = 64;

int64_t aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

class Builder {
 public:
  Builder(const Subgraph& subgraph, std::span<const ValueId> roots, int device, bool split)
      : subgraph_(subgraph),
        graph_(subgraph.graph()),
        roots_(roots),
        splits_(split),
        notes_(graph_.value_count()) {
    program_.device = device;
  }

  Program build() && {
    count_uses();
    find_totals();
    for (size_t i = 0; i < subgraph_.leaves().size(); ++i) {
      add_leaf(static_cast<int32_t>(i));
    }
    for (size_t i = 0; i < subgraph_.nodes().size(); ++i) {
      add_node(static_cast<int32_t>(i));
    }
    for (const ValueId root : roots_) {
      program_.roots.push_back(notes_[root].whole);
      program_.slots[program_.slots[notes_[root].whole].buffer].is_root = true;
    }
    return std::move(program_);
  }

 private:
  /// What is known about one value of the graph.
  struct Note {
    int32_t uses = 0;
    bool gathered = false;
    /// It is a combination of partial results, or a linear function of such values.
    bool partial = false;
    /// It is merged into the total of its one consumer, and never exists by itself.
    bool absorbed = false;
    SlotId slot = kNone;
    SlotId whole = kNone;
    /// The terms of a partial value, until its total is made.
    std::vector<SlotId> terms;
  };

  Cut cut(NodeId id) const { return splits_ ? subgraph_.cut(id) : Cut{}; }
  Layout split(ValueId id) const { return splits_ ? subgraph_.split(id) : Layout{}; }

  bool takes_piece(NodeId id, size_t operand) const {
    const Layout layout = split(graph_.operands(id)[operand]);
    return layout && layout == graph_.node(id).signature->rule.operand_layout(operand, cut(id));
  }

  void count_uses() {
    const auto use = [&](ValueId id, bool as_piece) {
      ++notes_[id].uses;
      notes_[id].gathered |= !as_piece && split(id);
    };
    for (const NodeId id : subgraph_.nodes()) {
      const auto operands = graph_.operands(id);
      for (size_t i = 0; i < operands.size(); ++i) {
        if (!graph_.node(id).signature->operands[i].shape_only) {
          use(operands[i], takes_piece(id, i));
        }
      }
    }
    for (const ValueId root : roots_) {
      use(root, false);
    }
  }

  bool is_sum(ValueId id) const {
    const Node& node = graph_.node(graph_.value(id).node);
    return !cut(graph_.value(id).node) ||
           node.signature->rule.combiners[id - node.first_result] == Combiner::Sum;
  }

  bool is_whole_addition(ValueId id) const {
    const Signature& producer = graph_.producer(id);
    return producer.linear && producer.operands.size() > 1 && is_computed(id) && !split(id);
  }

  // See Note [Totals].
  void find_totals() {
    for (const NodeId id : subgraph_.nodes()) {
      const Node& node = graph_.node(id);
      if (cut(id)) {
        for (size_t r = 0; r < node.signature->results.size(); ++r) {
          const auto value = static_cast<ValueId>(node.first_result + r);
          notes_[value].partial = is_computed(value) && !split(value);
        }
      } else if (node.signature->linear) {
        for (const ValueId operand : graph_.operands(id)) {
          Note& note = notes_[operand];
          note.partial |= splits_ && note.uses == 1 && is_whole_addition(operand) &&
                          is_whole_addition(node.first_result);
          note.absorbed = note.partial && note.uses == 1 && is_sum(operand);
          notes_[node.first_result].partial |= note.absorbed;
        }
      }
    }
  }

  bool is_computed(ValueId id) const { return subgraph_.needs(id) && !graph_.value(id).is_known; }

  OpId add_op(Op op) {
    const auto id = static_cast<OpId>(program_.ops.size());
    if (op.kind != Op::Kind::View) {
      for (const SlotId operand : op.operands) {
        if (operand == kNone) {
          continue;
        }
        const SlotId buffer = program_.slots[operand].buffer;
        auto& readers = program_.slots[buffer].readers;
        if (readers.empty() || readers.back() != id) {
          readers.push_back(id);
          op.inputs.push_back(buffer);
        }
      }
    }
    op.first_result = static_cast<SlotId>(program_.slots.size());
    program_.ops.push_back(std::move(op));
    return id;
  }

  /// Gives the newest op one more result, of this value's type.
  SlotId add_slot(ValueId like, Layout layout = {}) {
    const Node& node = graph_.node(graph_.value(like).node);
    if (kept_.insert(node.signature).second) {
      program_.signatures.push_back(node.signature->shared_from_this());
    }
    Slot slot;
    slot.op = static_cast<OpId>(program_.ops.size() - 1);
    slot.signature = node.signature;
    slot.result = like - node.first_result;
    slot.split = layout;
    slot.buffer = static_cast<SlotId>(program_.slots.size());
    if (slot.type().device == program_.device) {
      slot.bytes = aligned(slot.type().geometry.bytes());
    }
    ++program_.ops.back().result_count;
    program_.slots.push_back(std::move(slot));
    return program_.slots.back().buffer;
  }

  void add_leaf(int32_t index) {
    const ValueId value = subgraph_.leaves()[index];
    add_op({.kind = Op::Kind::Leaf, .source = index});
    notes_[value].slot = notes_[value].whole = add_slot(value);
    Slot& slot = program_.slots.back();
    slot.is_spilled = graph_.value(value).is_spilled;
    slot.bytes = slot.is_spilled ? slot.bytes : 0;
  }

  void add_node(int32_t index) {
    const NodeId id = subgraph_.nodes()[index];
    const Node& node = graph_.node(id);
    const Signature& signature = *node.signature;
    if (!cut(id) && signature.linear && notes_[node.first_result].partial) {
      merge_terms(id);
      return;
    }
    const bool view = signature.kind == Signature::Kind::View;
    Op op{view ? Op::Kind::View : Op::Kind::Compute, index, &signature, cut(id)};
    const auto operands = graph_.operands(id);
    for (size_t i = 0; i < operands.size(); ++i) {
      const Note& note = notes_[operands[i]];
      const SlotId slot = takes_piece(id, i) ? note.slot : note.whole;
      op.operands.push_back(signature.operands[i].shape_only ? kNone : slot);
    }
    add_op(std::move(op));
    if (signature.results.empty()) {
      program_.signatures.push_back(signature.shared_from_this());
    }
    const auto count = static_cast<int32_t>(signature.results.size());
    const SlotId first = program_.ops.back().first_result;
    for (int32_t r = 0; r < count; ++r) {
      add_slot(node.first_result + r, signature.rule.result_layout(r, cut(id)));
    }
    if (view) {
      program_.slots.back().bytes = 0;
      program_.slots.back().buffer = program_.slots[program_.ops.back().operands[0]].buffer;
    }
    for (int32_t r = 0; r < count; ++r) {
      if (is_computed(node.first_result + r)) {
        define(node.first_result + r, first + r);
      }
    }
  }

  void define(ValueId value, SlotId slot) {
    Note& note = notes_[value];
    note.slot = note.whole = slot;
    if (note.partial) {
      note.terms = {slot};
      finish_total(value);
    } else if (note.gathered) {
      add_op({.kind = Op::Kind::Gather, .cut = split(value), .operands = {slot}});
      note.whole = add_slot(value);
    }
  }

  void merge_terms(NodeId id) {
    const ValueId result = graph_.node(id).first_result;
    std::vector<SlotId>& terms = notes_[result].terms;
    for (const ValueId operand : graph_.operands(id)) {
      Note& note = notes_[operand];
      if (note.absorbed) {
        if (note.terms.size() > terms.size()) {
          terms.swap(note.terms);
        }
        terms.insert(terms.end(), note.terms.begin(), note.terms.end());
      } else {
        add_op({.kind = Op::Kind::Term, .operands = {note.whole}});
        terms.push_back(add_slot(result));
        program_.slots.back().bytes = 0;
      }
    }
    finish_total(result);
  }

  void finish_total(ValueId value) {
    Note& note = notes_[value];
    if (note.absorbed) {
      return;
    }
    add_op({.kind = Op::Kind::Total, .operands = note.terms});
    note.slot = note.whole = add_slot(value);
    Slot& total = program_.slots.back();
    const Signature::Result& type = total.type();
    const bool widens = type.sum_itemsize > 0 && total.bytes > 0;
    total.accumulator_bytes =
        widens ? aligned(type.geometry.numel() * type.sum_itemsize) : total.bytes;
    for (const SlotId term : note.terms) {
      program_.slots[term].total = note.slot;
    }
  }

  const Subgraph& subgraph_;
  const Graph& graph_;
  std::span<const ValueId> roots_;
  bool splits_;
  std::vector<Note> notes_;
  std::unordered_set<const Signature*> kept_;
  Program program_;
};

}  // namespace

bool Program::is_barrier(OpId id) const {
  return ops[id].kind == Op::Kind::Gather ||
         (ops[id].cut &&
          std::ranges::any_of(results(id), [](const Slot& slot) { return slot.total != kNone; }));
}

Program make_program(const Subgraph& subgraph, std::span<const ValueId> roots, int device,
                     bool split) {
  Program program = Builder(subgraph, roots, device, split).build();
  const Graph& graph = subgraph.graph();
  for (const NodeId id : subgraph.nodes()) {
    const Node& node = graph.node(id);
    for (int32_t result = 0; result < std::ssize(node.signature->results); ++result) {
      const ValueId value = node.first_result + result;
      program.has_ties |= node.signature->results[result].has_ties && subgraph.needs(value) &&
                          graph.has_ties(value);
    }
  }
  return program;
}

}  // namespace wholebatch::plan
