#include "record/trace.h"

#include "record/fusions.h"
#include "record/kernels.h"

namespace wholebatch::record {

NodeId Trace::add_node(const Kernel& kernel, std::span<const ValueId> operands,
                       std::span<const c10::IValue> scalars) {
  if (graph_.node_count() >= kMostNodes) {
    throw std::invalid_argument(
        c10::str("wholebatch: a block may have at most ", kMostNodes,
                 " operators and operands waiting. Give each step of a loop a block of its own."));
  }
  Descent descent = Descent::None;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Descent most = kernel.operands[i].shape_only ? Descent::Shape : Descent::Data;
    descent = std::max(descent, std::min(descents_[operands[i]], most));
  }
  const NodeId id = graph_.add(kernel, operands);
  descents_.resize(graph_.value_count(), descent);
  notes_.push_back({.first_scalar = static_cast<int32_t>(scalars_.size())});
  scalars_.insert(scalars_.end(), scalars.begin(), scalars.end());
  if (kernel.results.empty()) {
    effects_.push_back(id);
  }
  return id;
}

ValueId Trace::add(const Kernel& kernel, std::span<const ValueId> operands,
                   std::span<const c10::IValue> scalars) {
  const NodeId id = add_node(kernel, operands, scalars);
  tracker_.catch_up();
  if (!graph_.node(id).is_view() || choice(id).lacks_rule) {
    notes_[id].name = operator_ != nullptr ? intern(*operator_) : ir::kNone;
    notes_[id].where = intern(frontend_.where());
  }
  return graph_.node(id).first_result;
}

ValueId Trace::add_input(const TensorType& type, ir::Layout batch, Descent descent) {
  const ValueId id = graph_.add_leaf(*input_kernel(type));
  graph_.value(id).is_data = descent == Descent::Data;
  has_data_ |= descent == Descent::Data;
  if (batch) {
    graph_.mark(id, {batch, ir::Layout{}});
  }
  descents_.push_back(descent);
  notes_.emplace_back();
  tracker_.catch_up();
  return id;
}

ValueId Trace::add_copy(ValueId id, ir::Layout batch) {
  const KernelPtr kernel = copy_kernel(type(id));
  if (!batch) {
    return add(*kernel, {{id}});
  }
  const ValueId copy = graph_.node(add_node(*kernel, {{id}}, {})).first_result;
  graph_.mark(copy, {batch, ir::Layout{}});
  descents_[copy] = Descent::Data;
  has_data_ = true;
  tracker_.catch_up();
  return copy;
}

void Trace::set_known(ValueId id, bool known, bool spilled) {
  ir::Value& value = graph_.value(id);
  value.is_known = known;
  value.is_spilled = spilled;
  value.is_data = descents_[id] == Descent::Data;
}

TensorType Trace::type(ValueId id) const {
  return as_kernel(graph_.producer(id)).result_type(graph_.value(id).result);
}

std::span<const c10::IValue> Trace::scalars(NodeId id) const {
  const ir::Node& node = graph_.node(id);
  if (node.kind != ir::Node::Kind::Call) {
    return {};
  }
  const size_t count = as_kernel(*node.signature).call.scalar_arguments.size();
  return std::span(scalars_).subspan(notes_[id].first_scalar, count);
}

Site Trace::site(NodeId id) const {
  const Note& note = notes_[id];
  return {note.name != ir::kNone ? texts_[note.name] : graph_.node(id).signature->name,
          note.where != ir::kNone ? texts_[note.where] : ""};
}

void Trace::set_site(NodeId id, const Site& site) {
  notes_[id].name = intern(site.name);
  notes_[id].where = intern(site.where);
}

int32_t Trace::intern(const std::string& text) {
  if (const auto found = text_ids_.find(text); found != text_ids_.end()) {
    return found->second;
  }
  const auto id = static_cast<int32_t>(texts_.size());
  text_ids_.emplace(texts_.emplace_back(text), id);
  return id;
}

passes::Extract Trace::extract(std::span<const ValueId> roots,
                               std::span<const NodeId> effects) const {
  passes::Extract step = passes::extract(graph_, tracker_, roots, effects);
  step.graph.number_sources();
  return step;
}

passes::Dialect Trace::dialect(const passes::Extract& step) const {
  return {.fuser = find_fusion,
          .lines = [this, &step](NodeId id) { return site(step.old_nodes[id]).where; }};
}

std::vector<ValueId> Trace::compact(std::span<const ValueId> roots) {
  passes::Extract kept = passes::extract(graph_, tracker_, roots, effects_);
  std::deque<Note> notes;
  std::vector<c10::IValue> kept_scalars;
  effects_.clear();
  for (const NodeId id : kept.graph.nodes()) {
    const NodeId old = kept.old_nodes[id];
    notes.emplace_back(notes_[old]).first_scalar = static_cast<int32_t>(kept_scalars.size());
    if (kept.graph.node(id).kind == ir::Node::Kind::Call) {
      std::ranges::copy(scalars(old), std::back_inserter(kept_scalars));
    }
    if (kept.graph.results(id).empty()) {
      effects_.push_back(id);
    }
  }
  std::vector<Descent> descents(kept.old_values.size());
  std::ranges::transform(kept.old_values, descents.begin(),
                         [&](ValueId id) { return descents_[id]; });

  had_batch_ = has_batch();
  graph_ = std::move(kept.graph);
  graph_.roots.clear();
  tracker_ = passes::Tracker(graph_, graph_.marks());
  notes_ = std::move(notes);
  scalars_ = std::move(kept_scalars);
  descents_ = std::move(descents);
  inputs_.renumber(kept.new_values);
  return std::move(kept.new_values);
}

int64_t Trace::bytes() const {
  // From the resident set of long unrolled loops: a node's share of the plans, of the executor's
  // state and of the front end's own graph. For a short step that is lost in the heap's slack.
  constexpr int64_t kSurroundingBytes = 950;
  constexpr int64_t kShortStep = 2048;
  constexpr size_t kTextBytes = 192;
  return graph_.own_bytes() + tracker_.own_bytes() + inputs_.bytes() +
         kSurroundingBytes * std::max<int64_t>(0, graph_.node_count() - kShortStep) +
         static_cast<int64_t>(descents_.size() + scalars_.size() * sizeof(c10::IValue) +
                              notes_.size() * sizeof(Note) + texts_.size() * kTextBytes);
}

}  // namespace wholebatch::record
