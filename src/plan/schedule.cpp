// Placing whole ops between the sweeps: as late as possible, unless running one frees memory.

#include "plan/schedule.h"

#include "plan/deliveries.h"

namespace wholebatch::plan {
namespace {

class Scheduler {
 public:
  explicit Scheduler(const Program& program)
      : program_(program),
        done_(program.ops.size()),
        exists_(program.slots.size()),
        accumulating_(program.slots.size()),
        unread_(program.slots.size()),
        deliveries_(program) {
    for (SlotId id = 0; id < std::ssize(program.slots); ++id) {
      unread_[id] = static_cast<int32_t>(program.readers[id].size());
      exists_[id] = program.ops[program.slots[id].op].kind == Op::Kind::Leaf;
    }
    for (OpId id = 0; id < std::ssize(program.ops); ++id) {
      const Op::Kind kind = program.ops[id].kind;
      done_[id] = kind == Op::Kind::Leaf || kind == Op::Kind::View || kind == Op::Kind::Local;
    }
  }

  Schedule run(std::vector<Group> sweeps) && {
    ConeFinder cones(program_);
    for (int32_t sweep = 0; sweep < std::ssize(sweeps); ++sweep) {
      const auto& fresh = cones.find(sweeps[sweep], [&](SlotId id) { return exists_[id]; });
      for (const OpId id : whole_ops_behind(fresh)) {
        run_whole(id);
      }
      schedule_.stages.push_back({.sweep = sweep});
      for (const OpId id : fresh) {
        finish(id, std::ranges::binary_search(sweeps[sweep], id));
      }
      run_freeing_ops();
    }
    for (OpId id = 0; id < std::ssize(program_.ops); ++id) {
      if (!program_.ops[id].cut) {
        run_whole(id);
      }
    }
    schedule_.sweeps = std::move(sweeps);
    return std::move(schedule_);
  }

 private:
  std::vector<OpId> whole_ops_behind(std::vector<OpId> stack) {
    std::vector<OpId> found;
    while (!stack.empty()) {
      const OpId id = stack.back();
      stack.pop_back();
      for (const SlotId input : program_.inputs[id]) {
        const OpId producer = program_.slots[input].op;
        if (!program_.ops[producer].cut && !done_[producer] && !queued_[producer]) {
          queued_[producer] = true;
          found.push_back(producer);
          stack.push_back(producer);
        }
      }
    }
    std::ranges::sort(found);
    return found;
  }

  void run_whole(OpId id) {
    if (!done_[id]) {
      schedule_.stages.push_back({.op = id});
      finish(id, true);
      run_freeing_ops();
    }
  }

  void finish(OpId id, bool with_whole_results) {
    if (!done_[id]) {
      done_[id] = true;
      for (const SlotId input : program_.inputs[id]) {
        if (--unread_[input] == 1) {
          reconsider_readers(input);
        }
      }
    }
    if (with_whole_results || !program_.ops[id].is_barrier) {
      deliveries_.note_done(id);
    }
    for (const SlotId slot : program_.results(id)) {
      if (const Slot& result = program_.slots[slot]; result.split || with_whole_results) {
        exists_[slot] = true;
        reconsider_readers(slot);
        if (result.total != kNone && !accumulating_[result.total]) {
          accumulating_[result.total] = true;
          for (const SlotId term : program_.inputs[program_.slots[result.total].op]) {
            candidates_.push_back(program_.slots[term].op);
          }
        }
      }
    }
  }

  void reconsider_readers(SlotId id) {
    if (!program_.slots[id].split) {
      const auto readers = program_.readers[id];
      candidates_.insert(candidates_.end(), readers.rbegin(), readers.rend());
    }
  }

  /// And the deliveries that become possible.
  void run_freeing_ops() {
    const auto run_now = [&](OpId id) {
      schedule_.stages.push_back({.op = id});
      finish(id, true);
    };
    while (true) {
      for (const OpId id : deliveries_.take_ready()) {
        if (!done_[id]) {
          run_now(id);
        }
      }
      if (candidates_.empty()) {
        return;
      }
      const OpId id = candidates_.back();
      candidates_.pop_back();
      if (!done_[id] && !program_.ops[id].cut && frees_memory(id)) {
        run_now(id);
      }
    }
  }

  bool frees_memory(OpId id) const {
    const Op& op = program_.ops[id];
    int64_t freed = 0;
    for (const SlotId input : program_.inputs[id]) {
      if (!exists_[input]) {
        return false;
      }
      const Slot& slot = program_.slots[input];
      // Which leaves wait on disk depends on the budget, so the order must not see their bytes.
      freed += unread_[input] == 1 && !slot.is_root && !slot.is_spilled ? slot.bytes : 0;
    }
    int64_t taken = 0;
    for (const SlotId slot : program_.results(id)) {
      const Slot& result = program_.slots[slot];
      const bool opens_total = result.total != kNone && !accumulating_[result.total];
      taken += opens_total ? program_.slots[result.total].accumulator_bytes() : result.bytes;
    }
    return op.kind == Op::Kind::Total || taken <= freed;
  }

  const Program& program_;
  std::vector<bool> done_;
  std::vector<bool> queued_ = std::vector<bool>(done_.size());
  std::vector<bool> exists_;
  std::vector<bool> accumulating_;
  /// For each slot, how many of its readers have not run yet.
  std::vector<int32_t> unread_;
  Deliveries deliveries_;
  std::vector<OpId> candidates_;
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Program& program, const std::vector<OpCost>& costs, int parts) {
  return Scheduler(program).run(divide_sweeps(program, group_barriers(program, costs), parts));
}

}  // namespace wholebatch::plan
