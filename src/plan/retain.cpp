// The choice is made as a cache would make it that knows the future. Each sweep offers everything
// that it computes. While that is too much, the value that saves the least time for each byte and
// each sweep that it waits is evicted. Evicting a value makes its neighbours dearer to lose, which
// spaces checkpoints out along a chain. What a backward sweep recomputes is offered again, so the
// checkpoints move down the network with it.

#include "plan/retain.h"

#include <queue>

namespace wholebatch::plan {

class Retainer::Search {
 public:
  Search(const Retainer& retainer, int64_t capacity, bool may_spill)
      : retainer_(retainer),
        program_(retainer.program_),
        capacity_(capacity),
        may_spill_(may_spill),
        states_(program_.slots.size()),
        visits_(program_.ops.size()) {}

  std::optional<Retention> run(double cost_limit) && {
    ConeFinder cones(program_);
    for (const Group& sweep : retainer_.schedule_.sweeps) {
      const auto& cone = cones.find(sweep, [&](SlotId id) { return states_[id].available; });
      for (const OpId id : cone) {
        work_ += retainer_.costs_[id].work;
        for (const SlotId input : program_.ops[id].inputs) {
          if (states_[input].available && !cones.contains(program_.slots[input].op)) {
            note_read(input);
          }
        }
        offer_results(id);
      }
      if (work_ > cost_limit) {
        return std::nullopt;
      }
      evict();
      ++now_;
    }
    for (SlotId id = 0; id < std::ssize(states_); ++id) {
      drop(id);
    }
    return std::move(retention_);
  }

 private:
  struct State {
    bool available = false;
    Stored stored;
    int32_t previous_read = 0;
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

  void enqueue(SlotId id, double worth) { queue_.push({worth, id, ++states_[id].version}); }

  void note_read(SlotId id) {
    State& state = states_[id];
    if (state.stored.first < now_ && state.stored.last < now_) {
      state.previous_read = std::exchange(state.stored.last, now_);
      if (!state.stored.spilled) {
        in_use_.push_back(id);
        enqueue(id, 0);
      }
    }
  }

  bool is_in_use(SlotId id) const {
    return states_[id].stored.first < now_ && states_[id].stored.last == now_;
  }

  /// Lets the present sweep recompute a value that it was going to read.
  void take_back_read(SlotId id) {
    states_[id].stored.last = states_[id].previous_read;
    work_ += recompute_cost(program_.slots[id].op, [&](SlotId source) { note_read(source); });
  }

  void offer_results(OpId id) {
    for (SlotId slot = program_.ops[id].first_result; const Slot& result : program_.results(id)) {
      State& state = states_[slot];
      if (result.split && !result.type().opaque && !state.available) {
        state.available = true;
        state.stored = {slot, now_, now_, false};
        bytes_ += result.bytes;
        enqueue(slot, 0);
      }
      ++slot;
    }
  }

  void evict() {
    while (!queue_.empty() && (bytes_ > capacity_ || queue_.top().worth <= 0)) {
      const Entry entry = queue_.top();
      queue_.pop();
      if (entry.version != states_[entry.slot].version) {
        continue;
      }
      const Appraisal appraisal = appraise(entry.slot);
      if (appraisal.worth > entry.worth) {
        enqueue(entry.slot, appraisal.worth);
        continue;
      }
      bytes_ -= program_.slots[entry.slot].bytes;
      if (appraisal.better_spilled) {
        states_[entry.slot].stored.spilled = true;
        continue;
      }
      if (is_in_use(entry.slot)) {
        take_back_read(entry.slot);
      }
      drop(entry.slot);
    }
    for (const SlotId id : std::exchange(in_use_, {})) {
      if (states_[id].available && !states_[id].stored.spilled) {
        enqueue(id, 0);  // With this read behind it, it is worth less.
      }
    }
  }

  /// A value's life ends at its last read, however long it stayed in the cache.
  void drop(SlotId id) {
    State& state = states_[id];
    if (state.available && state.stored.last > state.stored.first) {
      retention_.push_back(state.stored);
    }
    state.available = false;
  }

  Appraisal appraise(SlotId id) {
    find_uses(id);
    if (is_in_use(id)) {
      uses_.insert(uses_.begin(), now_);
    }
    if (uses_.empty()) {
      return {};
    }
    const Slot& slot = program_.slots[id];
    const Stored& stored = states_[id].stored;
    const double recompute = recompute_cost(slot.op, [](SlotId) {});
    const double write = stored.last > stored.first ? 0 : store_cost(slot, false);
    const auto kept = [&](double uses) { return write + uses * load_cost(slot, false); };
    const auto spilled = [&](double uses) {
      return store_cost(slot, true) + uses * load_cost(slot, true);
    };
    Appraisal appraisal;
    double uses = 0;
    for (const int32_t sweep : uses_) {
      ++uses;
      const double lost = may_spill_ ? std::min(uses * recompute, spilled(uses)) : uses * recompute;
      const double held = static_cast<double>(slot.bytes + 1) * (sweep - now_ + 1);
      appraisal.worth = std::max(appraisal.worth, (lost - kept(uses)) / held);
    }
    appraisal.better_spilled = may_spill_ && spilled(uses) < uses * recompute;
    return appraisal;
  }

  bool visit(OpId id) { return std::exchange(visits_[id], visit_) != visit_; }

  /// The later sweeps that read the slot, or recompute from it something that is not available.
  void find_uses(SlotId id) {
    ++visit_;
    uses_.clear();
    stack_.assign(1, id);
    while (!stack_.empty()) {
      const SlotId next = stack_.back();
      stack_.pop_back();
      const auto& reads = retainer_.reads_[next];
      uses_.insert(uses_.end(), std::ranges::upper_bound(reads, now_), reads.end());
      for (const OpId reader : program_.slots[next].readers) {
        if (retainer_.first_sweep_[reader] > now_ || !visit(reader)) {
          continue;
        }
        for (SlotId slot = program_.ops[reader].first_result;
             const Slot& result : program_.results(reader)) {
          if (result.split && !states_[slot].available) {
            stack_.push_back(slot);
          }
          ++slot;
        }
      }
    }
    std::ranges::sort(uses_);
    uses_.erase(std::ranges::unique(uses_).begin(), uses_.end());
  }

  /// Calls `read(slot)` for each available slot that the recomputation starts from.
  template <class Read>
  double recompute_cost(OpId id, Read read) {
    ++visit_;
    double cost = 0;
    stack_.assign(1, id);
    while (!stack_.empty()) {
      const OpId next = stack_.back();
      stack_.pop_back();
      cost += retainer_.costs_[next].work;
      for (const SlotId input : program_.ops[next].inputs) {
        const Slot& slot = program_.slots[input];
        if (states_[input].available) {
          read(input);
        } else if (slot.split && visit(slot.op)) {
          stack_.push_back(slot.op);
        }
      }
    }
    return cost;
  }

  const Retainer& retainer_;
  const Program& program_;
  int64_t capacity_;
  bool may_spill_;
  int32_t now_ = 0;
  int64_t bytes_ = 0;
  double work_ = 0;
  std::vector<State> states_;
  std::priority_queue<Entry> queue_;
  std::vector<SlotId> in_use_;
  Retention retention_;

  std::vector<uint32_t> visits_;
  uint32_t visit_ = 0;
  std::vector<int32_t> stack_;
  std::vector<int32_t> uses_;
};

Retainer::Retainer(const Program& program, const Schedule& schedule,
                   const std::vector<OpCost>& costs)
    : program_(program),
      schedule_(schedule),
      costs_(costs),
      first_sweep_(program.ops.size(), INT32_MAX),
      reads_(program.slots.size()) {
  ConeFinder cones(program);
  for (int32_t sweep = 0; sweep < std::ssize(schedule.sweeps); ++sweep) {
    const auto is_older = [&](SlotId id) { return first_sweep_[program.slots[id].op] < sweep; };
    for (const OpId id : cones.find(schedule.sweeps[sweep], is_older)) {
      first_sweep_[id] = std::min(first_sweep_[id], sweep);
      for (const SlotId input : program.ops[id].inputs) {
        if (program.slots[input].split && is_older(input)) {
          reads_[input].push_back(sweep);
          has_choices_ = true;
        }
      }
    }
  }
}

std::optional<Retention> Retainer::choose(int64_t capacity, bool may_spill,
                                          double cost_limit) const {
  return Search(*this, capacity, may_spill).run(cost_limit);
}

int64_t Retainer::peak_bytes(const Retention& retention) const {
  std::vector<int64_t> change(schedule_.sweeps.size() + 1);
  for (const Stored& stored : retention) {
    const int64_t bytes = stored.spilled ? 0 : program_.slots[stored.slot].bytes;
    change[stored.first] += bytes;
    change[stored.last + 1] -= bytes;
  }
  int64_t live = 0;
  int64_t peak = 0;
  for (const int64_t bytes : change) {
    live += bytes;
    peak = std::max(peak, live);
  }
  return peak;
}

}  // namespace wholebatch::plan
