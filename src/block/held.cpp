#include "block/held.h"

#include <ranges>

#include "aten/internals.h"
#include "passes/ties.h"

namespace wholebatch {
namespace {

/// With `spill=`, held values may take this share of the budget. So may they in a step that has no
/// batch of several rows, where nothing tells its activations from what is worth holding.
constexpr int64_t kHeldShare = 8;
/// Peers must hold the same whatever their budgets, so theirs is a limit on each choice.
constexpr int64_t kLargestSharedChoice = int64_t{16} << 20;

}  // namespace

Values Held::worth_holding(const passes::Extract& step, const Values& live) const {
  const ir::Graph& graph = trace_.graph();
  passes::Cuts cuts(step.graph);
  cuts.follow_marks(/*slides=*/false, /*is_batch=*/true);
  int64_t room = INT64_MAX;
  int64_t largest = INT64_MAX;
  const bool has_peers = options_.batch_across != nullptr;
  if (!trace_.has_batch() && !has_peers) {  // Peers must hold the same.
    room = account_.budget() / kHeldShare;
    largest = room / kHeldShare;
    std::ranges::for_each(held_for_good(), [&](ir::ValueId id) { room -= graph.bytes(id); });
  }
  // Who reads an index or a mask goes on by it, so the graph must too. See Note [Ties].
  const Values choices = passes::find_choices(step.graph, step.graph.roots);
  int64_t choice_room = has_peers || choices.empty() ? INT64_MAX : room_for_choices();
  Values values;
  graph.walk(live, [&](ir::ValueId id) {
    const ir::ValueId in_step = id < std::ssize(step.new_values) ? step.new_values[id] : ir::kNone;
    const bool is_computed =
        in_step != ir::kNone &&
        step.graph.node(step.graph.value(in_step).node).kind == ir::Node::Kind::Call;
    const bool holds = is_computed && !trace_.batch(id) && !cuts.split(in_step) &&
                       graph.buffer(id) == id && trace_.is_work(id) &&
                       graph.bytes(id) <= std::min(largest, room);
    const bool is_choice = is_computed && std::ranges::binary_search(choices, in_step) &&
                           graph.bytes(id) <= (has_peers ? kLargestSharedChoice : choice_room);
    if (holds || is_choice) {
      values.push_back(id);
      (holds ? room : choice_room) -= graph.bytes(id);
    }
    return !holds && !is_choice;
  });
  std::ranges::sort(values);
  return values;
}

Values Held::held_for_good() const {
  Values spares = spares_;
  std::ranges::sort(spares);
  Values values;
  std::ranges::set_difference(data_ | std::views::keys, spares, std::back_inserter(values));
  return values;
}

int64_t Held::room_for_choices() const {
  int64_t room = account_.budget() / kHeldShare;
  for (const ir::ValueId id : held_for_good()) {
    room -= trace_.graph().type(id).is_discrete ? trace_.graph().bytes(id) : 0;
  }
  return room;
}

bool Held::settle_choices(const Values& values, const passes::Extract& step) {
  if (spares_.empty()) {
    return false;
  }
  const WithoutSpares hidden(*this);
  const Values choices = passes::find_choices(trace_.graph(), values);
  const auto is_at_hand = [&](ir::ValueId id) {
    return data_.contains(id) || step.new_values[id] != ir::kNone;
  };
  if (!std::ranges::all_of(choices, is_at_hand)) {
    return drop_spares();
  }
  for (const ir::ValueId id : choices) {
    if (data_.contains(id) && trace_.graph().bytes(id) <= room_for_choices()) {
      std::erase(spares_, id);
      trace_.set_known(id, true);
    }
  }
  return false;
}

Held::WithoutSpares::WithoutSpares(Held& held)
    : held_(held), was_hidden_(std::exchange(held.are_spares_hidden_, true)) {
  for (size_t i = 0; i < held_.spares_.size() && !was_hidden_; ++i) {
    held_.trace_.set_known(held_.spares_[i], false);
  }
}

Held::WithoutSpares::~WithoutSpares() {
  held_.are_spares_hidden_ = was_hidden_;
  for (size_t i = 0; i < held_.spares_.size() && !was_hidden_; ++i) {
    held_.trace_.set_known(held_.spares_[i], true);
  }
}

void Held::hold(ir::ValueId id, at::Tensor data) {
  const WithoutSpares hidden(*this);
  if (!passes::selected_from(trace_.graph(), id).empty()) {
    selections_.push_back(id);
  }
  data_[id] = {std::move(data)};
  evaluations_[id] = evaluation_;
  trace_.set_known(id, true);
}

void Held::hold_spare(ir::ValueId id, at::Tensor data, bool is_cautious) {
  const WithoutSpares hidden(*this);
  hold(id, std::move(data));
  trace_.set_known(id, false);
  are_spares_cautious_ = is_cautious && (are_spares_cautious_ || spares_.empty());
  spares_.push_back(id);
}

int64_t Held::spare_bytes() const {
  int64_t bytes = 0;
  std::ranges::for_each(spares_, [&](ir::ValueId id) { bytes += trace_.graph().bytes(id); });
  return bytes;
}

void Held::note_use_of_spares(const passes::Extract& step) {
  std::ranges::stable_partition(spares_,
                                [&](ir::ValueId id) { return step.new_values[id] == ir::kNone; });
}

bool Held::drop_spares(int64_t left_bytes) {
  const size_t count = spares_.size();
  int64_t bytes = spare_bytes();
  drop_spares_if([&](ir::ValueId id) {
    return std::exchange(bytes, bytes - trace_.graph().bytes(id)) > left_bytes;
  });
  return spares_.size() < count;
}

void Held::drop_spares_if(c10::function_ref<bool(ir::ValueId)> is_dropped) {
  for (const ir::ValueId id : std::exchange(spares_, {})) {
    if (is_dropped(id)) {
      data_.erase(id);
      trace_.set_known(id, false);
    } else {
      spares_.push_back(id);
    }
  }
  std::erase_if(selections_, [&](ir::ValueId id) { return !data_.contains(id); });
}

const run::Data* Held::find(ir::ValueId id) const {
  const auto found = data_.find(id);
  return found == data_.end() ? nullptr : &found->second;
}

void Held::forget(ir::ValueId id) {
  data_.erase(id);
  std::erase(selections_, id);
  std::erase(spares_, id);
  trace_.set_known(id, false);
}

void Held::clear() {
  drop_spares();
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
  if (!spares_.empty()) {
    graph.walk(roots, reach);
    drop_spares_if([&](ir::ValueId id) { return !reachable[id]; });
    reachable.assign(reachable.size(), false);
  }
  const WithoutSpares hidden(*this);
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
  const Values held = held_for_good();
  for (const ir::ValueId id : std::views::reverse(held)) {
    run::Data& data = data_.at(id);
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
  for (const Values* ids : {&selections_, &spares_}) {
    std::ranges::for_each(*ids, [&](ir::ValueId id) { trace_.set_known(id, false); });
  }
  Values renumbered = trace_.compact(roots);
  const auto evaluations = std::exchange(evaluations_, {});
  for (auto& [old, data] : std::exchange(data_, {})) {
    if (const ir::ValueId id = renumbered[old]; id != ir::kNone) {
      trace_.set_known(id, true, /*spilled=*/!data.tensor.defined() && data.blob);
      data_[id] = std::move(data);
      evaluations_[id] = evaluations.at(old);
    }
  }
  for (Values* ids : {&selections_, &spares_}) {
    std::ranges::transform(*ids, ids->begin(), [&](ir::ValueId id) { return renumbered[id]; });
    std::erase(*ids, ir::kNone);
  }
  return renumbered;
}

}  // namespace wholebatch
