#include "plan/program.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "passes/locals.h"
#include "plan/device.h"
#include "plan/trial.h"

namespace wholebatch::plan {
namespace {

class Builder {
 public:
  Builder(const passes::Cuts& cuts, const ProgramOptions& options)
      : cuts_(cuts),
        graph_(cuts.graph()),
        options_(options),
        is_local_(options.has_locals ? find_locals(cuts) : std::vector<bool>(graph_.node_count())),
        notes_(graph_.value_count()) {
    program_.device = options.device;
    program_.overlaps = is_accelerator(options.device) || trial().seed % 4 == 2;
    program_.ops.reserve(graph_.node_count());
    program_.slots.reserve(graph_.value_count());
  }

  Program build() && {
    count_uses();
    find_totals();
    for (const NodeId id : graph_.nodes()) {
      if (const Node::Kind kind = graph_.node(id).kind; kind != Node::Kind::Stub) {
        kind == Node::Kind::Leaf ? add_leaf(id) : add_call(id);
      }
    }
    add_roots();
    program_.readers = Lists(program_.inputs, static_cast<int32_t>(program_.slots.size()));
    find_axes();
    return std::move(program_);
  }

 private:
  /// What is known about one value of the graph.
  struct Note {
    int32_t uses = 0;
    SlotId slot = kNone;
    SlotId whole = kNone;
    bool gathered = false;
    /// It is a combination of partial results, or a linear function of such values.
    bool partial = false;
    /// It is merged into the total of its one consumer, and never exists by itself.
    bool absorbed = false;
  };

  void count_uses() {
    const auto use = [&](ValueId id, bool as_piece) {
      ++notes_[id].uses;
      notes_[id].gathered |= !as_piece && cuts_.split(id);
    };
    for (const NodeId id : graph_.nodes()) {
      graph_.for_inputs(id, [&](size_t i, ValueId value) { use(value, cuts_.takes_piece(id, i)); });
    }
    std::ranges::for_each(graph_.roots, [&](ValueId root) { use(root, false); });
  }

  bool is_sum(ValueId id) const {
    const Value& value = graph_.value(id);
    return !cuts_.cut(value.node) ||
           graph_.producer(id).rule.combiners[value.result] == Combiner::Sum;
  }

  bool is_whole_addition(ValueId id) const {
    return graph_.producer(id).linear && graph_.operands(graph_.value(id).node).size() > 1 &&
           !cuts_.split(id);
  }

  // See Note [Totals].
  void find_totals() {
    for (const NodeId id : graph_.nodes()) {
      const Node& node = graph_.node(id);
      if (cuts_.cut(id)) {
        for (const ValueId value : graph_.results(id)) {
          notes_[value].partial = notes_[value].uses > 0 && !cuts_.split(value);
        }
      } else if (node.signature->linear) {
        for (const ValueId operand : graph_.operands(id)) {
          Note& note = notes_[operand];
          note.partial |= options_.shares_totals && note.uses == 1 && is_whole_addition(operand) &&
                          is_whole_addition(node.first_result);
          note.absorbed = note.partial && note.uses == 1 && is_sum(operand);
          notes_[node.first_result].partial |= note.absorbed;
        }
      }
    }
  }

  void add_roots() {
    auto delivery = options_.deliveries.begin();
    for (int32_t index = 0; index < std::ssize(graph_.roots); ++index) {
      const SlotId slot = notes_[graph_.roots[index]].whole;
      if (delivery == options_.deliveries.end() || delivery->root != index) {
        program_.roots.push_back(slot);
        program_.slots[program_.slots[slot].buffer].is_root = true;
        continue;
      }
      std::vector<SlotId>& leaves = program_.overwritten[static_cast<OpId>(program_.ops.size())];
      for (const NodeId source : delivery++->overwritten) {
        if (const auto found = leaves_.find(source); found != leaves_.end()) {
          leaves.push_back(found->second);
        }
      }
      add_op({.sources = {index, kNone}, .kind = Op::Kind::Output}, {{slot}});
    }
  }

  void keep_alive(const Signature& signature) {
    if (kept_.insert(&signature).second) {
      program_.signatures.push_back(signature.shared_from_this());
    }
  }

  void add_op(Op op, std::span<const SlotId> operands, bool is_batch = false) {
    const auto id = static_cast<OpId>(program_.ops.size());
    op.first_result = static_cast<SlotId>(program_.slots.size());
    program_.ops.push_back(op);
    is_batch_.push_back(is_batch);
    program_.operands.open();
    program_.inputs.open();
    last_reader_.resize(program_.slots.size(), kNone);
    reads_data_ = false;
    const bool is_scheduled = op.kind != Op::Kind::View && op.kind != Op::Kind::Local;
    std::ranges::for_each(operands, [&](SlotId operand) { program_.operands.append(operand); });
    const auto depend_on = [&](SlotId operand) {
      if (operand == kNone || program_.is_local(operand)) {
        return;
      }
      const SlotId buffer = program_.slots[operand].buffer;
      reads_data_ |= program_.slots[buffer].is_data;
      if (is_scheduled && std::exchange(last_reader_[buffer], id) != id) {
        program_.inputs.append(buffer);
      }
    };
    std::ranges::for_each(operands, depend_on);
    if (is_scheduled && options_.has_locals) {
      for (const Program::LocalStep& step : program_.local_steps(id)) {
        std::ranges::for_each(program_.operands[step.op], depend_on);
      }
    }
  }

  /// Gives the newest op one more result, of this value's type.
  SlotId add_slot(ValueId like, Layout layout = {}) {
    keep_alive(graph_.producer(like));
    Slot slot{.signature = &graph_.producer(like),
              .split = layout,
              .result = graph_.value(like).result,
              .op = static_cast<OpId>(program_.ops.size() - 1),
              .buffer = static_cast<SlotId>(program_.slots.size()),
              .is_data = reads_data_ || layout,
              .can_store = layout ? cuts_.can_store(like) : !graph_.type(like).opaque};
    if (slot.type().device == program_.device) {
      slot.bytes = device_of(program_.device).allocated(graph_.bytes(like));
    }
    ++program_.ops.back().result_count;
    program_.slots.push_back(slot);
    return slot.buffer;
  }

  void add_leaf(NodeId id) {
    const ValueId value = graph_.node(id).first_result;
    add_op({.sources = graph_.node(id).sources, .kind = Op::Kind::Leaf}, {});
    notes_[value].slot = notes_[value].whole = add_slot(value);
    if (!options_.deliveries.empty()) {
      leaves_[graph_.node(id).sources[0]] = notes_[value].slot;
    }
    Slot& slot = program_.slots.back();
    slot.is_spilled = graph_.value(value).is_spilled;
    slot.is_data = graph_.value(value).is_data;
    slot.bytes = slot.is_spilled ? slot.bytes : 0;
  }

  void add_call(NodeId id) {
    const Node& node = graph_.node(id);
    const Signature& signature = *node.signature;
    if (!cuts_.cut(id) && signature.linear && notes_[node.first_result].partial) {
      merge_terms(id);
      return;
    }
    operands_.assign(signature.operands.size(), kNone);
    graph_.for_inputs(id, [&](size_t i, ValueId value) {
      operands_[i] = cuts_.takes_piece(id, i) ? notes_[value].slot : notes_[value].whole;
    });
    Op op{.signature = &signature, .cut = cuts_.cut(id), .sources = node.sources};
    if (signature.kind != Signature::Kind::Compute) {
      op.kind = node.is_view() ? Op::Kind::View : Op::Kind::Output;
    } else if (is_local_[id]) {
      op.kind = Op::Kind::Local;
    }
    keep_alive(signature);
    for (size_t i = 0; (op.cut || is_local_[id]) && i < operands_.size(); ++i) {
      if (const ValueId value = graph_.operands(id)[i]; operands_[i] == kNone) {
        keep_alive(graph_.producer(value));
        program_.stubs[{program_.ops.size(), i}] = {&graph_.producer(value),
                                                    graph_.value(value).result};
      }
    }
    add_op(op, operands_, cuts_.is_batch(id));
    for (const ValueId value : graph_.results(id)) {
      notes_[value].slot = notes_[value].whole = add_slot(value, cuts_.split(value));
      program_.ops.back().is_barrier |= op.cut && notes_[value].partial;
    }
    if (node.is_view()) {
      program_.slots.back().bytes = 0;
      program_.slots.back().buffer = program_.slots[operands_[0]].buffer;
    }
    std::ranges::for_each(graph_.results(id), [&](ValueId value) { make_whole(value); });
  }

  void make_whole(ValueId value) {
    Note& note = notes_[value];
    if (note.partial) {
      terms_[value] = {note.slot};
      finish_total(value);
    } else if (note.gathered) {
      add_op({.cut = cuts_.split(value),
              .sources = sources_of(value),
              .kind = Op::Kind::Gather,
              .is_barrier = true},
             {{note.slot}});
      note.whole = add_slot(value);
    }
  }

  Sources sources_of(ValueId value) const { return graph_.node(graph_.value(value).node).sources; }

  void merge_terms(NodeId id) {
    const ValueId result = graph_.node(id).first_result;
    std::vector<SlotId> terms;
    for (const ValueId operand : graph_.operands(id)) {
      if (notes_[operand].absorbed) {
        std::vector<SlotId> more = std::move(terms_.extract(operand).mapped());
        if (more.size() > terms.size()) {
          terms.swap(more);
        }
        terms.insert(terms.end(), more.begin(), more.end());
      } else {
        add_op({.sources = sources_of(result), .kind = Op::Kind::Term}, {{notes_[operand].whole}});
        terms.push_back(add_slot(result));
        program_.slots.back().bytes = 0;
      }
    }
    terms_[result] = std::move(terms);
    finish_total(result);
  }

  void finish_total(ValueId value) {
    Note& note = notes_[value];
    if (note.absorbed) {
      return;
    }
    const std::vector<SlotId> terms = std::move(terms_.extract(value).mapped());
    add_op({.sources = program_.producer(terms[0]).sources, .kind = Op::Kind::Total}, terms);
    note.slot = note.whole = add_slot(value);
    for (const SlotId term : terms) {
      program_.slots[term].total = note.slot;
    }
  }

  void find_axes() {
    std::vector<OpId> parents(program_.ops.size());
    std::iota(parents.begin(), parents.end(), 0);
    const auto first_of = [&](OpId id) {
      while (parents[id] != id) {
        id = parents[id] = parents[parents[id]];
      }
      return id;
    };
    for (const OpId id : program_.op_ids()) {
      for (const SlotId operand : program_.operands[id]) {
        if (operand != kNone && program_.slots[operand].split) {
          const auto [first, other] =
              std::minmax({first_of(id), first_of(program_.slots[operand].op)});
          parents[other] = first;
        }
      }
    }
    for (const OpId id : program_.op_ids()) {
      Op& op = program_.ops[id];
      if (!op.cut) {
        continue;
      }
      if (first_of(id) == id) {
        op.axis = static_cast<AxisId>(program_.axes.size());
        program_.axes.emplace_back();
      }
      op.axis = program_.ops[first_of(id)].axis;
      Axis& axis = program_.axes[op.axis];
      axis.is_batch |= is_batch_[id];
      axis.slides |= op.signature != nullptr && op.signature->rule.slides(op.cut);
      if (axis.example == kNone && program_.slots[op.first_result].split) {
        axis.example = op.first_result;
      }
    }
  }

  const passes::Cuts& cuts_;
  const Graph& graph_;
  ProgramOptions options_;
  std::vector<bool> is_local_;
  std::unordered_map<NodeId, SlotId> leaves_;
  std::vector<Note> notes_;
  /// The terms of each partial value, until its total is made.
  std::unordered_map<ValueId, std::vector<SlotId>> terms_;
  std::unordered_set<const Signature*> kept_;
  std::vector<OpId> last_reader_;
  std::vector<bool> is_batch_;
  std::vector<SlotId> operands_;
  bool reads_data_ = false;
  Program program_;
};

}  // namespace

Lists::Lists(const Lists& lists, int32_t count) : starts_(count + 1), items_(lists.items_.size()) {
  std::ranges::for_each(lists.items_, [&](int32_t key) { ++starts_[key]; });
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int32_t index = lists.size(); index-- > 0;) {
    for (const int32_t key : lists[index]) {
      items_[--starts_[key]] = index;
    }
  }
}

std::vector<Program::LocalStep> Program::local_steps(OpId reader) const {
  std::vector<LocalStep> steps;
  std::set<OpId> open;
  const auto needs = [&](OpId id, std::vector<SlotId>& last_reads) {
    for (const SlotId operand : operands[id]) {
      if (is_local(operand) && open.insert(slots[slots[operand].buffer].op).second) {
        last_reads.push_back(slots[operand].buffer);
      }
    }
  };
  std::vector<SlotId> taken;
  needs(reader, taken);
  while (!open.empty()) {  // From the latest, so that each slot is first seen by its last reader.
    LocalStep& step =
        steps.emplace_back(LocalStep{open.extract(std::prev(open.end())).value(), {}});
    needs(step.op, step.dying);
  }
  std::ranges::reverse(steps);
  return steps;
}

int64_t Slot::accumulator_bytes() const {
  const int64_t itemsize = type().sum_itemsize;
  return itemsize > 0 && bytes > 0
             ? device_of(type().device).allocated(type().geometry.numel() * itemsize)
             : bytes;
}

Program make_program(const passes::CutGraph& graph, const ProgramOptions& options) {
  Program program = Builder(graph.cuts, options).build();
  program.must_cut_alike = graph.must_cut_alike;
  return program;
}

}  // namespace wholebatch::plan
