// The choice is made as a cache would make it that knows the future. Each stage offers everything
// that it computes. While that is too much, the value that saves the least time for each byte and
// each sweep that it waits is evicted. Evicting a value makes its neighbours dearer to lose, which
// spaces checkpoints out along a chain. What is recomputed for the backward pass is offered again,
// so the checkpoints move down the network with it.

#include "plan/retain.h"

#include <limits>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>

namespace wholebatch::plan {
namespace {

/// Smaller whole values are not worth a write or a call.
constexpr int64_t kSmallestWhole = 4096;
/// Between sweeps, a whole op takes this long on the clock, where a sweep takes 1.
constexpr double kWholeOpTime = 0.01;
/// Appraising a value walks over what was evicted around it. Each op that runs pays for this many
/// steps of such walks, and each walk has the same number free. So the search stays linear.
constexpr int64_t kCredit = 32;
/// A choice that runs whole ops again more often than this, on average, is given up.
constexpr int64_t kMostRemakes = 8;

}  // namespace

class Retainer::Search {
 public:
  Search(const Retainer& retainer, int64_t capacity)
      : retainer_(retainer),
        program_(retainer.program_),
        capacity_(capacity),
        states_(program_.slots.size()),
        visits_(program_.ops.size()),
        cones_(program_) {
    for (const SlotId id : program_.slot_ids()) {
      if (program_.slots[id].is_spilled) {
        states_[id] = {.place = Place::Disk, .touched = kNone};
      }
    }
  }

  std::optional<Choice> run(double cost_limit) && {
    for (const Stage stage : retainer_.problem_.schedule->stages) {
      stage.sweep != kNone ? run_sweep(stage.sweep) : run_whole(stage.op);
      if (choice_.cost + retainer_.cost_to_come_[now_] > cost_limit ||
          remakes_ > kMostRemakes * std::ssize(program_.ops)) {
        return std::nullopt;
      }
      ++now_;
    }
    std::ranges::for_each(program_.slot_ids(), [&](SlotId id) { drop(id); });
    if (choice_.cost > cost_limit) {
      return std::nullopt;
    }
    std::ranges::sort(choice_.retention.stored);
    std::ranges::sort(choice_.retention.spilled);
    return std::move(choice_);
  }

 private:
  enum class Place : uint8_t { Nowhere, Memory, Disk };

  struct State {
    Place place = Place::Nowhere;
    /// For a whole slot: how many ops that are about to run need it, and the last stage of the
    /// retention that has made or read it.
    int32_t locks = 0;
    int32_t touched = 0;
    /// For a split slot: the sweep that made it, and the last two that have read it.
    int32_t first = 0;
    int32_t last = 0;
    int32_t previous = 0;
    /// Only the newest entry of a slot in the queue counts.
    uint32_t version = 0;
  };

  /// `worth` is a lower bound: it only grows as time passes and neighbours are evicted.
  struct Entry {
    double worth;
    SlotId slot;
    uint32_t version;

    bool operator<(const Entry& other) const {
      return std::tie(other.worth, other.slot) < std::tie(worth, slot);
    }
  };

  struct Appraisal {
    double worth = 0;
    bool better_spilled = false;
  };

  Freedom freedom(SlotId id) const { return retainer_.freedom_[id]; }
  bool is_split(SlotId id) const { return static_cast<bool>(program_.slots[id].split); }
  /// Whether reading it would take running its op.
  bool is_missing(SlotId id) const {
    return freedom(id) == Freedom::Recompute && states_[id].place == Place::Nowhere;
  }
  void enqueue(SlotId id, double worth) { queue_.push({worth, id, ++states_[id].version}); }
  bool visit(OpId id) { return std::exchange(visits_[id], visit_) != visit_; }

  void count_run(OpId id) {
    choice_.cost += retainer_.run_costs_[id];
    ++choice_.length;
    credit_ += kCredit;
  }

  void run_whole(OpId id) {
    const auto ops = std::span(&id, 1);
    lock_inputs(ops);
    remake_inputs(ops);
    execute(id);
  }

  void run_sweep(int32_t index) {
    const auto& cone = cones_.find(retainer_.problem_.schedule->sweeps[index],
                                   [&](SlotId id) { return !is_missing(id); });
    lock_inputs(cone);
    remake_inputs(cone);
    choice_.retention.stages.push_back({.sweep = index});
    sweep_ = index;
    for (const OpId id : cone) {
      count_run(id);
      for (const SlotId input : program_.inputs[id]) {
        if (!is_split(input) || !cones_.contains(program_.slots[input].op)) {
          note_read(input);
        }
      }
      for (const SlotId slot : program_.results(id)) {
        if (is_split(slot)) {
          offer(slot);
        }
      }
    }
    for (const OpId id : retainer_.problem_.schedule->sweeps[index]) {
      if (program_.ops[id].kind == Op::Kind::Gather) {
        offer(program_.ops[id].first_result);
      }
    }
    evict();
    sweep_ = kNone;
    std::ranges::for_each(cone, [&](OpId id) { unlock_inputs(id); });
    release();
  }

  /// Runs a whole op whose inputs are there, and locked.
  void execute(OpId id) {
    choice_.retention.stages.push_back({.op = id});
    count_run(id);
    std::ranges::for_each(program_.inputs[id], [&](SlotId input) { note_read(input); });
    std::ranges::for_each(program_.results(id), [&](SlotId slot) { offer(slot); });
    evict();
    unlock_inputs(id);
    release();
  }

  template <class Act>
  void for_lockable_inputs(OpId id, Act act) {
    for (const SlotId input : program_.inputs[id]) {
      if (!is_split(input) && freedom(input) != Freedom::None) {
        act(input);
      }
    }
  }

  void lock_inputs(std::span<const OpId> ops) {
    for (const OpId id : ops) {
      for_lockable_inputs(id, [&](SlotId input) { ++states_[input].locks; });
    }
  }

  void unlock_inputs(OpId id) {
    for_lockable_inputs(id, [&](SlotId input) { --states_[input].locks; });
  }

  /// Runs the whole ops behind those inputs that were dropped.
  void remake_inputs(std::span<const OpId> ops) {
    ++visit_;
    std::vector<OpId> prelude;
    const auto add_missing = [&](OpId id) {
      for_lockable_inputs(id, [&](SlotId input) {
        if (is_missing(input) && visit(program_.slots[input].op)) {
          prelude.push_back(program_.slots[input].op);
        }
      });
    };
    std::ranges::for_each(ops, add_missing);
    for (size_t next = 0; next < prelude.size();) {  // It grows on the way.
      add_missing(prelude[next++]);
    }
    std::ranges::sort(prelude);
    remakes_ += std::ssize(prelude);
    lock_inputs(prelude);
    std::ranges::for_each(prelude, [&](OpId id) { execute(id); });
  }

  int32_t present_stage() const {
    return static_cast<int32_t>(choice_.retention.stages.size()) - 1;
  }

  void note_read(SlotId id) {
    State& state = states_[id];
    if (state.place == Place::Nowhere) {
      return;
    }
    if (is_split(id)) {
      if (state.first < sweep_ && state.last < sweep_) {
        state.previous = std::exchange(state.last, sweep_);
        in_use_.push_back(id);
        if (state.place == Place::Memory) {
          enqueue(id, 0);
        }
      }
      return;
    }
    if (state.place == Place::Disk) {
      if (state.touched != kNone) {
        choice_.retention.spilled.push_back({state.touched, id});
        choice_.cost += store_cost(program_.slots[id], true) + load_cost(program_.slots[id], true);
      }
      state.place = Place::Memory;
      bytes_ += program_.slots[id].bytes;
    }
    if (std::exchange(state.touched, present_stage()) != present_stage()) {
      in_use_.push_back(id);
    }
  }

  void offer(SlotId id) {
    State& state = states_[id];
    const bool is_new = state.place == Place::Nowhere;
    if (freedom(id) == Freedom::None ||
        (is_split(id) && (!is_new || !program_.slots[id].can_store))) {
      return;
    }
    bytes_ += state.place != Place::Memory ? retainer_.problem_.own_bytes(id) : 0;
    state.place = Place::Memory;
    if (is_split(id)) {
      state.first = state.last = sweep_;
      enqueue(id, 0);
    } else {
      state.touched = present_stage();
      in_use_.push_back(id);
    }
  }

  /// With this stage behind them, the values that it has used are worth less.
  void release() {
    for (const SlotId id : std::exchange(in_use_, {})) {
      if (states_[id].place == Place::Memory) {
        enqueue(id, 0);
      }
    }
  }

  bool is_being_read(SlotId id) const {
    return is_split(id) && states_[id].first < sweep_ && states_[id].last == sweep_;
  }

  void evict() {
    const int64_t room = capacity_ - retainer_.rest_[now_];
    while (!queue_.empty() && (bytes_ > room || queue_.top().worth <= 0)) {
      const Entry entry = queue_.top();
      queue_.pop();
      const SlotId id = entry.slot;
      State& state = states_[id];
      // A whole value that is locked is queued again when it has been read.
      if (entry.version != state.version || state.place != Place::Memory || state.locks > 0 ||
          (!is_split(id) && state.touched == present_stage())) {
        continue;
      }
      const Appraisal appraisal = appraise(id);
      if (appraisal.worth > entry.worth) {
        enqueue(id, appraisal.worth);
        continue;
      }
      bytes_ -= retainer_.problem_.own_bytes(id);
      if (appraisal.better_spilled || freedom(id) == Freedom::Spill) {
        state.place = Place::Disk;  // It is written only if it is read again.
        continue;
      }
      if (is_being_read(id)) {  // The present sweep recomputes it after all.
        state.last = state.previous;
        choice_.cost += recompute_cost(program_.slots[id].op, [&](SlotId source) {
          if (is_split(source)) {
            note_read(source);
          }
        });
      }
      drop(id);
    }
    choice_.peak_bytes = std::max(choice_.peak_bytes, bytes_ + retainer_.rest_[now_]);
  }

  /// A value's life ends at its last read, however long it stayed in the cache.
  void drop(SlotId id) {
    State& state = states_[id];
    if (state.place != Place::Nowhere && state.last > state.first) {
      const bool spilled = state.place == Place::Disk;
      choice_.retention.stored.push_back({id, state.first, state.last, spilled});
      choice_.cost +=
          store_cost(program_.slots[id], spilled) + load_cost(program_.slots[id], spilled);
    }
    state.place = Place::Nowhere;
  }

  Appraisal appraise(SlotId id) {
    find_uses(id);
    if (is_being_read(id)) {
      uses_.insert(uses_.begin(), now_);
    }
    if (uses_.empty()) {
      return {};
    }
    const Slot& slot = program_.slots[id];
    const State& state = states_[id];
    const double recompute = freedom(id) == Freedom::Recompute
                                 ? recompute_cost(slot.op, [](SlotId) {})
                                 : std::numeric_limits<double>::infinity();
    const double write = state.last > state.first ? 0 : store_cost(slot, false);
    const auto kept = [&](double uses) { return write + uses * load_cost(slot, false); };
    const auto spilled = [&](double uses) {
      const bool can_spill = retainer_.moves_.spills || slot.is_spilled;
      return can_spill ? store_cost(slot, true) + uses * load_cost(slot, true)
                       : std::numeric_limits<double>::infinity();
    };
    // A whole value that was made again, or fetched, serves all its later readers.
    const size_t counted = slot.split ? uses_.size() : 1;
    Appraisal appraisal;
    double uses = 0;
    for (const int32_t stage : std::span(uses_).first(counted)) {
      ++uses;
      const double time = retainer_.clock_[stage + 1] - retainer_.clock_[now_];
      const double held = static_cast<double>(slot.bytes + 1) * time;
      const double lost = std::min(uses * recompute, spilled(uses));
      appraisal.worth = std::max(appraisal.worth, (lost - kept(uses)) / held);
    }
    appraisal.better_spilled = spilled(uses) < uses * recompute;
    return appraisal;
  }

  /// Takes one step of a walk that has had `steps` already, if there is credit for it.
  bool can_walk(int64_t steps) {
    const bool pays = steps >= kCredit && credit_ > 0;
    credit_ -= pays ? 1 : 0;
    return steps < kCredit || pays;
  }

  /// The later stages that read the slot, or recompute from it something that is missing.
  void find_uses(SlotId id) {
    ++visit_;
    uses_.clear();
    stack_.clear();
    // A whole op may yet have to run for the present stage.
    const int32_t past = sweep_ != kNone ? now_ : now_ - 1;
    if (retainer_.last_need_[id] > past) {
      stack_.push_back(id);
    }
    for (int64_t steps = 0; !stack_.empty(); ++steps) {
      const SlotId next = stack_.back();
      stack_.pop_back();
      if (!can_walk(steps)) {
        uses_.push_back(retainer_.last_need_[next]);
        continue;
      }
      const auto reads = retainer_.reads_[next];
      uses_.insert(uses_.end(), std::ranges::upper_bound(reads, now_), reads.end());
      for (const OpId reader : program_.readers[next]) {
        if (retainer_.first_stage_[reader] > now_ || !visit(reader)) {
          continue;
        }
        std::ranges::copy_if(
            program_.results(reader), std::back_inserter(stack_),
            [&](SlotId slot) { return is_missing(slot) && retainer_.last_need_[slot] > now_; });
      }
    }
    std::ranges::sort(uses_);
    uses_.erase(std::ranges::unique(uses_).begin(), uses_.end());
  }

  /// Calls `read(slot)` for each slot that the recomputation starts from.
  template <class Read>
  double recompute_cost(OpId id, Read read) {
    ++visit_;
    double cost = 0;
    stack_.assign(1, id);
    for (int64_t steps = 0; !stack_.empty() && can_walk(steps); ++steps) {
      const OpId next = stack_.back();
      stack_.pop_back();
      cost += retainer_.problem_.costs[next].work;
      for (const SlotId input : program_.inputs[next]) {
        if (!is_missing(input)) {
          read(input);
        } else if (visit(program_.slots[input].op)) {
          stack_.push_back(program_.slots[input].op);
        }
      }
    }
    return cost;
  }

  const Retainer& retainer_;
  const Program& program_;
  int64_t capacity_;
  /// The stage of the schedule, and its sweep while that runs.
  int32_t now_ = 0;
  int32_t sweep_ = kNone;
  int64_t bytes_ = 0;
  int64_t credit_ = 0;
  int64_t remakes_ = 0;
  std::vector<State> states_;
  std::priority_queue<Entry> queue_;
  std::vector<SlotId> in_use_;
  Choice choice_;

  std::vector<uint32_t> visits_;
  uint32_t visit_ = 0;
  ConeFinder cones_;
  std::vector<int32_t> stack_;
  std::vector<int32_t> uses_;
};

Retainer::Retainer(const Problem& problem, Moves moves, const Limits& limits)
    : problem_(problem), program_(*problem.program), moves_(moves) {
  for (const OpId id : program_.op_ids()) {
    const Op& op = program_.ops[id];
    const int64_t rows =
        op.cut && program_.axes[op.axis].is_batch ? problem.own(op.cut.rows).count : 1;
    const int64_t calls = std::max<int64_t>(rows - 1, 0) / limits.most_at_once(op.cut.rows) + 1;
    const OpCost cost = op.kind == Op::Kind::Local ? OpCost{} : problem.costs[id];
    run_costs_.push_back(cost.work + static_cast<double>(calls) * cost.overhead);
  }
  least_cost_ = std::reduce(run_costs_.begin(), run_costs_.end());
  find_reads();
  for (const SlotId id : program_.slot_ids()) {
    freedom_.push_back(freedom_of(id));
    if (freedom_[id] != Freedom::None && !reads_[id].empty()) {
      const int64_t bytes = std::max<int64_t>(1, problem.own_bytes(id));
      smallest_bytes_ = smallest_bytes_ == 0 ? bytes : std::min(smallest_bytes_, bytes);
    }
  }
  find_last_needs();
  add_up_the_rest();
  most_capacity_ = least_capacity_;
  if (smallest_bytes_ > 0) {
    const auto all = choose(INT64_MAX, std::numeric_limits<double>::infinity());
    most_capacity_ = all ? all->peak_bytes : most_capacity_;
  }
}

void Retainer::find_reads() {
  const Schedule& schedule = *problem_.schedule;
  first_stage_.assign(program_.ops.size(), INT32_MAX);
  clock_.push_back(0);
  ConeFinder cones(program_);
  Lists by_stage;
  std::vector<int32_t> last_read(program_.slots.size(), kNone);
  for (int32_t now = 0; const Stage stage : schedule.stages) {
    const auto is_older = [&](SlotId id) { return first_stage_[program_.slots[id].op] < now; };
    const auto run = [&](OpId id) {
      first_stage_[id] = std::min(first_stage_[id], now);
      for (const SlotId input : program_.inputs[id]) {
        if ((!program_.slots[input].split || is_older(input)) &&
            std::exchange(last_read[input], now) != now) {
          by_stage.append(input);
        }
      }
    };
    by_stage.open();
    if (stage.sweep != kNone) {
      std::ranges::for_each(cones.find(schedule.sweeps[stage.sweep], is_older), run);
    } else {
      run(stage.op);
    }
    clock_.push_back(clock_.back() + (stage.sweep != kNone ? 1 : kWholeOpTime));
    ++now;
  }
  reads_ = Lists(by_stage, static_cast<int32_t>(program_.slots.size()));

  cost_to_come_.assign(schedule.stages.size(), 0);
  for (const OpId id : program_.op_ids()) {
    if (0 < first_stage_[id] && first_stage_[id] < INT32_MAX) {
      cost_to_come_[first_stage_[id] - 1] += run_costs_[id];
    }
  }
  std::partial_sum(cost_to_come_.rbegin(), cost_to_come_.rend(), cost_to_come_.rbegin());
}

Retainer::Freedom Retainer::freedom_of(SlotId id) const {
  const Slot& slot = program_.slots[id];
  const Op& op = program_.ops[slot.op];
  if (slot.split) {
    return slot.buffer == id ? Freedom::Recompute : Freedom::None;
  }
  if (op.kind == Op::Kind::Local) {
    return Freedom::None;
  }
  const bool is_partial = op.cut && op.kind != Op::Kind::Gather;
  if (slot.is_spilled) {
    return Freedom::Spill;
  }
  if (slot.bytes < kSmallestWhole || slot.is_root || !slot.can_store || is_partial) {
    return Freedom::None;
  }
  if (moves_.remakes && op.kind == Op::Kind::Compute) {
    // Dropping it keeps its inputs alive, which is no gain if they are as large and cannot go too.
    int64_t kept = 0;
    for (const SlotId input : program_.inputs[slot.op]) {
      const bool stays = freedom_[input] == Freedom::None && !program_.slots[input].is_root;
      kept += stays ? program_.slots[input].bytes : 0;
    }
    if (kept < slot.bytes) {
      return Freedom::Recompute;
    }
  }
  return moves_.spills ? Freedom::Spill : Freedom::None;
}

void Retainer::find_last_needs() {
  last_need_.assign(program_.slots.size(), kNone);
  for (const SlotId id : std::views::reverse(program_.slot_ids())) {
    last_need_[id] = std::max(last_need_[id], reads_[id].empty() ? kNone : reads_[id].back());
    if (freedom_[id] == Freedom::Recompute) {
      for (const SlotId input : program_.inputs[program_.slots[id].op]) {
        last_need_[input] = std::max(last_need_[input], last_need_[id]);
      }
    }
  }
}

void Retainer::add_up_the_rest() {
  const auto stages = static_cast<int32_t>(problem_.schedule->stages.size());
  rest_.assign(stages + 1, 0);
  const auto add = [&](int32_t first, int32_t last, int64_t bytes) {
    if (first <= last) {
      rest_[first] += bytes;
      rest_[last + 1] -= bytes;
    }
  };
  for (const SlotId id : program_.slot_ids()) {
    const Slot& slot = program_.slots[id];
    const Op& op = program_.ops[slot.op];
    const int32_t made = first_stage_[slot.op];
    if (op.kind == Op::Kind::Total) {
      int32_t opened = made;
      for (const SlotId term : program_.inputs[slot.op]) {
        opened = std::min(opened, first_stage_[program_.slots[term].op]);
      }
      add(opened, made - 1, slot.accumulator_bytes());
    }
    if (freedom_[id] == Freedom::None && (!op.cut || op.kind == Op::Kind::Gather)) {
      add(made, slot.is_root ? stages - 1 : (reads_[id].empty() ? kNone : reads_[id].back()),
          slot.bytes);
    }
  }
  std::partial_sum(rest_.begin(), rest_.end(), rest_.begin());
  least_capacity_ = std::ranges::max(rest_);
  for (int32_t now = 0; const Stage stage : problem_.schedule->stages) {
    int64_t bytes = rest_[now++];
    for (const SlotId id :
         stage.op != kNone ? program_.results(stage.op) : std::views::iota(0, 0)) {
      bytes -= program_.slots[id].bytes;
    }
    unavoidable_bytes_ = std::max(unavoidable_bytes_, bytes);
  }
}

std::optional<Retainer::Choice> Retainer::choose(int64_t capacity, double cost_limit) const {
  return Search(*this, capacity).run(cost_limit);
}

}  // namespace wholebatch::plan
