#include "block/held.h"

#include <ranges>

#include "aten/internals.h"
#include "passes/ties.h"

namespace wholebatch {
namespace {

/// With `spill=`, held values may take this share of the budget. So may they in a step that has no
/// batch of several rows, where nothing tells its activations from what is worth holding.
constexpr int64_t kHeldShare = 8;

}  // namespace

Values Held::worth_holding(const passes::Extract& step, const Values& live) const {
  const ir::Graph& graph = trace_.graph();
  passes::Cuts cuts(step.graph);
  cuts.follow_marks(/*slides=*/false, /*is_batch=*/true);
  int64_t room = INT64_MAX;
  int64_t largest = INT64_MAX;
  if (!trace_.has_batch() && options_.batch_across == nullptr) {  // Peers must hold the same.
    room = account_.budget() / kHeldShare;
    largest = room / kHeldShare;
    std::ranges::for_each(data_ | std::views::keys,
                          [&](ir::ValueId id) { room -= graph.bytes(id); });
  }
  Values values;
  graph.walk(live, [&](ir::ValueId id) {
    const ir::ValueId in_step = id < std::ssize(step.new_values) ? step.new_values[id] : ir::kNone;
    const bool is_computed =
        in_step != ir::kNone &&
        step.graph.node(step.graph.value(in_step).node).kind == ir::Node::Kind::Call;
    const bool holds = is_computed && !trace_.batch(id) && !cuts.split(in_step) &&
                       graph.buffer(id) == id && trace_.is_work(id) &&
                       graph.bytes(id) <= std::min(largest, room);
    if (holds) {
      values.push_back(id);
      room -= graph.bytes(id);
    }
    return !holds;
  });
  std::ranges::sort(values);
  return values;
}

void Held::hold(ir::ValueId id, at::Tensor data) {
  if (!passes::selected_from(trace_.graph(), id).empty()) {
    selections_.push_back(id);
  }
  data_[id] = {std::move(data)};
  trace_.set_known(id, true);
}

const run::Data* Held::find(ir::ValueId id) const {
  const auto found = data_.find(id);
  return found == data_.end() ? nullptr : &found->second;
}

void Held::forget(ir::ValueId selection) {
  data_.erase(selection);
  std::erase(selections_, selection);
  trace_.set_known(selection, false);
}

void Held::clear() {
  data_.clear();
  selections_.clear();
}

std::vector<bool> Held::keep_reachable(Values roots) {
  const ir::Graph& graph = trace_.graph();
  std::vector<bool> reachable(graph.value_count());
  const auto reach = [&](ir::ValueId id) {
    const bool is_new = !reachable[id];
    reachable[id] = true;
    return is_new;
  };
  graph.walk(roots, reach);
  // One that only another selection needs stays as it is, or a running maximum would keep the
  // graph of every step.
  std::erase_if(selections_, [&](ir::ValueId id) { return !reachable[id]; });
  roots.clear();
  for (const ir::ValueId id : selections_) {
    std::ranges::copy(graph.operands(graph.value(id).node), std::back_inserter(roots));
  }
  graph.walk(roots, reach);
  std::erase_if(data_, [&](const auto& entry) { return !reachable[entry.first]; });
  return reachable;
}

run::Spill* Held::spill() {
  if (options_.spill && !spill_) {
    spill_ = run::open_spill(*options_.spill);
  }
  return spill_.get();
}

// The oldest go first: in an unrolled loop they are the last to be needed again.
void Held::spill_most() {
  if (!options_.spill) {
    return;
  }
  const KernelScope scope;
  int64_t room = account_.budget() / kHeldShare;
  for (auto& [id, data] : std::views::reverse(data_)) {
    if (!data.tensor.defined() || trace_.graph().type(id).opaque ||
        data.tensor.device() != account_.device()) {
      continue;
    }
    const auto bytes = static_cast<int64_t>(data.tensor.nbytes());
    room -= bytes;
    if (room < 0) {
      std::shared_ptr<run::Blob> blob = spill()->reserve(bytes);
      blob->write(0, data.tensor);
      data = {at::Tensor(), std::move(blob)};
      trace_.set_known(id, true, /*spilled=*/true);
      reporter_.note_spill(bytes);
    }
  }
}

Values Held::compact_trace(const Values& roots) {
  std::ranges::for_each(selections_, [&](ir::ValueId id) { trace_.set_known(id, false); });
  Values renumbered = trace_.compact(roots);
  for (auto& [old, data] : std::exchange(data_, {})) {
    if (const ir::ValueId id = renumbered[old]; id != ir::kNone) {
      trace_.set_known(id, true, /*spilled=*/!data.tensor.defined() && data.blob);
      data_[id] = std::move(data);
    }
  }
  std::ranges::transform(selections_, selections_.begin(),
                         [&](ir::ValueId id) { return renumbered[id]; });
  std::erase(selections_, ir::kNone);
  return renumbered;
}

}  // namespace wholebatch
