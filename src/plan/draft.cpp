#include "plan/draft.h"

namespace wholebatch::plan {
namespace {

using Action = Step::Action;

class Drafter {
 public:
  Drafter(const Program& program, const std::vector<OpCost>& costs, const Retention& retention,
          size_t sweeps)
      : program_(program),
        costs_(costs),
        cones_(program),
        starting_(sweeps),
        stored_(program.slots.size()),
        seen_(program.slots.size(), kNone),
        last_step_(program.slots.size()),
        owned_(program.slots.size()) {
    for (const Stored& stored : retention) {
      starting_[stored.first].push_back(stored);
    }
  }

  /// Sweeps are drafted in order.
  Draft draft(const Group& barriers, int32_t index) {
    now_ = index;
    for (const Stored& stored : starting_[now_]) {
      stored_[stored.slot] = stored;
    }
    Draft draft;
    draft.sweep.rows = program_.ops[barriers[0]].cut.rows;
    draft.sweep.cause = barriers.back();
    const auto available = [&](SlotId id) {
      return stored_[id].first < now_ && now_ <= stored_[id].last;
    };
    for (const OpId id : cones_.find(barriers, available)) {
      load_inputs(draft, id);
      run(draft, id, std::ranges::binary_search(barriers, id));
    }
    measure(draft);
    return draft;
  }

 private:
  bool first_sight(SlotId id) { return std::exchange(seen_[id], now_) != now_; }

  void load_inputs(Draft& draft, OpId id) {
    for (const SlotId input : program_.ops[id].inputs) {
      if (!first_sight(input)) {
        continue;
      }
      draft.reads.push_back(input);
      if (const Slot& slot = program_.slots[input]; slot.split) {
        const bool spilled = stored_[input].spilled;
        draft.sweep.steps.push_back({spilled ? Action::Fetch : Action::Load, input, {}});
        draft.traffic += load_cost(slot, spilled);
        owned_[input] = spilled || !slot.type().geometry.rows_are_outermost(slot.split);
      }
    }
  }

  void run(Draft& draft, OpId id, bool is_barrier) {
    const Op& op = program_.ops[id];
    draft.sweep.steps.push_back({is_barrier ? Action::Reduce : Action::Run, id, {}});
    (op.kind == Op::Kind::Compute ? draft.work : draft.traffic) += costs_[id].work;
    draft.overhead += costs_[id].overhead;
    for (SlotId slot = op.first_result; const Slot& result : program_.results(id)) {
      const Stored& stored = stored_[slot];
      if (result.split) {
        seen_[slot] = now_;
        owned_[slot] = true;
        if (stored.slot != kNone && stored.first == now_) {
          draft.sweep.steps.push_back({stored.spilled ? Action::Spill : Action::Keep, slot, {}});
          draft.traffic += store_cost(result, stored.spilled);
          draft.fills.push_back(slot);
        }
      } else if (is_barrier && (op.kind == Op::Kind::Gather || result.total != kNone)) {
        draft.fills.push_back(result.total != kNone ? result.total : slot);
      }
      ++slot;
    }
  }

  /// Calls `touch(slot, is_new)` for each micro-batch that a step reads or makes.
  template <class Touch>
  void for_pieces(const Step& step, Touch touch) const {
    if (step.action != Action::Run && step.action != Action::Reduce) {
      touch(step.id, step.action == Action::Load || step.action == Action::Fetch);
      return;
    }
    const Op& op = program_.ops[step.id];
    for (const SlotId input : op.inputs) {
      if (program_.slots[input].split) {
        touch(input, false);
      }
    }
    for (SlotId slot = op.first_result; slot < op.first_result + op.result_count; ++slot) {
      if (program_.slots[slot].split) {
        touch(slot, true);
      }
    }
  }

  void measure(Draft& draft) {
    auto& steps = draft.sweep.steps;
    for (size_t i = 0; i < steps.size(); ++i) {
      for_pieces(steps[i], [&](SlotId id, bool) { last_step_[id] = i; });
    }
    Footprint live;
    std::vector<SlotId> reusable;
    for (size_t i = 0; i < steps.size(); ++i) {
      Step& step = steps[i];
      Footprint during = live;
      reusable.clear();
      for_pieces(step, [&](SlotId id, bool is_new) {
        const Footprint size = owned_[id] ? footprint(program_.slots[id]) : Footprint{};
        if (is_new) {
          live += size;
        }
        if (last_step_[id] == i) {
          step.dying.push_back(id);
          live -= size;
          if (owned_[id]) {
            reusable.push_back(id);
          }
        }
      });
      during += transient(step, reusable);
      draft.footprints.push_back(during);
    }
  }

  Footprint transient(const Step& step, std::span<const SlotId> reusable) const {
    if (step.action == Action::Run || step.action == Action::Reduce) {
      return working_set(program_, step.id, reusable);
    }
    const Slot& slot = program_.slots[step.id];
    const bool on_disk = step.action == Action::Spill || step.action == Action::Fetch;
    const bool arrives = step.action == Action::Load || step.action == Action::Fetch;
    Footprint size = arrives && owned_[step.id] ? footprint(slot) : Footprint{};
    if (on_disk && !slot.type().geometry.rows_are_outermost(slot.split)) {
      size += footprint(slot);  // On disk the rows are outermost, which takes a copy.
    }
    return size;
  }

  const Program& program_;
  const std::vector<OpCost>& costs_;
  ConeFinder cones_;
  std::vector<std::vector<Stored>> starting_;
  std::vector<Stored> stored_;
  std::vector<int32_t> seen_;
  std::vector<size_t> last_step_;
  /// Whether a micro-batch has memory of its own, and is not a slice of what was kept.
  std::vector<bool> owned_;
  int32_t now_ = 0;
};

}  // namespace

std::vector<Draft> draft_sweeps(const Program& program, const Schedule& schedule,
                                const std::vector<OpCost>& costs, const Retention& retention) {
  Drafter drafter(program, costs, retention, schedule.sweeps.size());
  std::vector<Draft> drafts(schedule.sweeps.size());
  for (int32_t index = 0; index < std::ssize(drafts); ++index) {
    drafts[index] = drafter.draft(schedule.sweeps[index], index);
  }
  return drafts;
}

}  // namespace wholebatch::plan
