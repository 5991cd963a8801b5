#include "plan/assemble.h"

#include <cmath>
#include <map>

#include "plan/draft.h"

namespace wholebatch::plan {
namespace {

using Action = Step::Action;

/// Micro-batches are sized for this share of the room, since an allocator cannot pack perfectly.
constexpr double kFill = 0.9;
/// Smaller whole values are not worth a write.
constexpr int64_t kSmallestSpill = 4096;

/// By the rows of a batch.
using MicroBatches = std::map<int64_t, int64_t>;

/// Walks the stages with the whole values that exist between them. It leaves the sweeps' steps out.
class Assembler {
 public:
  Assembler(const Program& program, const Schedule& schedule, const std::vector<OpCost>& costs,
            const std::vector<Draft>& drafts, bool spill_wholes, const Limits& limits)
      : program_(program),
        schedule_(schedule),
        costs_(costs),
        drafts_(drafts),
        spill_wholes_(spill_wholes),
        limits_(limits),
        states_(program.slots.size()) {}

  /// A sweep that `fixed` has no size for takes the largest that fits.
  Plan run(MicroBatches fixed) && {
    fixed_ = std::move(fixed);
    find_next_uses();
    for (stage_ = 0; stage_ < schedule_.stages.size(); ++stage_) {
      const Schedule::Stage stage = schedule_.stages[stage_];
      const bool is_sweep = stage.sweep != kNone;
      if (is_sweep || plan_.phases.empty() || plan_.phases.back().is_sweep) {
        plan_.phases.push_back({.is_sweep = is_sweep});
      }
      const double cost_before = plan_.cost + plan_.work;
      for (const Use use : uses_[stage_]) {
        fetch(use.slot);
      }
      if (is_sweep) {
        add_sweep(stage.sweep);
      } else {
        add_op(stage.op);
      }
      release_used();
      plan_.phases.back().cost += plan_.cost + plan_.work - cost_before;
    }
    std::ranges::for_each(program_.roots, [&](SlotId id) { fetch(program_.slots[id].buffer); });
    plan_.fits = plan_.least_bytes <= limits_.bytes;
    plan_.cost += plan_.work;
    return std::move(plan_);
  }

 private:
  static constexpr int32_t kNever = -1;

  struct Use {
    SlotId slot;
    /// How many sweeps run before the next stage that needs the same data, or kNever.
    int32_t wait;
  };

  struct State {
    int64_t bytes = 0;  ///< In memory now.
    bool on_disk = false;
    bool was_written = false;
  };

  void find_next_uses() {
    uses_.resize(schedule_.stages.size());
    auto sweeps_before = static_cast<int32_t>(schedule_.sweeps.size());
    std::vector<int32_t> next(program_.slots.size(), kNever);
    for (size_t id = 0; id < next.size(); ++id) {
      next[id] = program_.slots[id].is_root ? sweeps_before : kNever;
      states_[id].on_disk = states_[id].was_written = program_.slots[id].is_spilled;
    }
    for (size_t index = uses_.size(); index-- > 0;) {
      const Schedule::Stage stage = schedule_.stages[index];
      const int32_t sweeps_after = sweeps_before;
      sweeps_before -= stage.sweep != kNone ? 1 : 0;
      const auto use = [&](SlotId id, bool is_made_here) {
        uses_[index].push_back({id, next[id] == kNever ? kNever : next[id] - sweeps_after});
        next[id] = is_made_here ? kNever : sweeps_before;
      };
      if (stage.sweep != kNone) {
        std::ranges::for_each(drafts_[stage.sweep].reads, [&](SlotId id) { use(id, false); });
        for (const SlotId id : drafts_[stage.sweep].fills) {
          if (program_.ops[program_.slots[id].op].kind != Op::Kind::Total) {
            use(id, true);
          }
        }
        continue;
      }
      const Op& op = program_.ops[stage.op];
      if (op.kind != Op::Kind::Total) {
        std::ranges::for_each(op.inputs, [&](SlotId id) { use(id, false); });
      }
      for (SlotId id = op.first_result; id < op.first_result + op.result_count; ++id) {
        use(id, true);
      }
    }
  }

  void resize(SlotId id, int64_t bytes) {
    live_ += bytes - std::exchange(states_[id].bytes, bytes);
  }

  void note_peak(double least, double actual, OpId op) {
    const auto bytes = [&](double extra) { return live_ + static_cast<int64_t>(std::ceil(extra)); };
    if (bytes(least) > plan_.least_bytes) {
      plan_.least_bytes = bytes(least);
      plan_.hungriest = op;
    }
    plan_.peak_bytes = std::max(plan_.peak_bytes, bytes(actual));
    if (!plan_.phases.empty()) {
      Phase& phase = plan_.phases.back();
      phase.held_bytes = std::max(phase.held_bytes, live_);
      phase.peak_bytes = std::max(phase.peak_bytes, bytes(actual));
    }
  }

  void move_over_disk(Action action, SlotId id) {
    plan_.steps.push_back({action, id, {}});
    states_[id].on_disk = action == Action::Spill;
    resize(id, states_[id].on_disk ? 0 : program_.slots[id].bytes);
    plan_.cost += static_cast<double>(program_.slots[id].bytes) / kSpillBytesPerSecond;
  }

  void fetch(SlotId id) {
    if (states_[id].on_disk) {
      move_over_disk(Action::Fetch, id);
      note_peak(0, 0, program_.slots[id].op);
    }
  }

  void open_total(SlotId id) { resize(id, program_.slots[id].accumulator_bytes); }

  void add_op(OpId id) {
    const Op& op = program_.ops[id];
    plan_.steps.push_back({Action::Run, id, {}});
    std::vector<SlotId> reusable;
    for (const Use use : uses_[stage_]) {
      if (use.wait == kNever && states_[use.slot].bytes > 0) {
        reusable.push_back(use.slot);
      }
    }
    double extra = working_set(program_, id, reusable).fixed;
    if (op.kind == Op::Kind::Term) {
      open_total(program_.results(id)[0].total);
    } else if (op.kind == Op::Kind::Total) {
      const Slot& total = program_.results(id)[0];
      extra = total.accumulator_bytes > total.bytes ? static_cast<double>(total.bytes) : 0;
    }
    note_peak(extra, extra, id);
    for (SlotId slot = op.first_result; const Slot& result : program_.results(id)) {
      resize(slot++, result.bytes);
    }
    (op.kind == Op::Kind::Compute ? plan_.work : plan_.cost) += costs_[id].work;
  }

  void add_sweep(int32_t index) {
    const Draft& draft = drafts_[index];
    const Sweep& sweep = draft.sweep;
    const Share own = limits_.spread.own(sweep.rows);
    plan_.steps.push_back({Action::Sweep, index, {}});
    for (const SlotId id : draft.fills) {
      if (program_.ops[program_.slots[id].op].kind == Op::Kind::Total) {
        open_total(id);
      } else if (!program_.slots[id].split) {
        resize(id, program_.slots[id].bytes);
      }
    }
    for (const Step& step : sweep.steps) {
      if (step.action == Action::Keep) {
        resize(step.id, program_.slots[step.id].bytes);
      } else if (step.action == Action::Spill) {
        plan_.spilled_bytes +=
            program_.slots[step.id].type().geometry.bytes() / sweep.rows * own.count;
      }
    }
    static const Round kNoRound;
    const Round& round = schedule_.rounds.empty() ? kNoRound : schedule_.rounds[index];
    const auto packets = static_cast<double>(round.packet_workspace);
    note_peak(packets, packets, sweep.cause);
    live_ += round.bucket_workspace;
    const int64_t micro_batch = own.count > 0 ? choose_micro_batch(draft, own.count) : 0;
    for (size_t i = 0; i < sweep.steps.size(); ++i) {
      const Step& step = sweep.steps[i];
      const bool is_op = step.action == Action::Run || step.action == Action::Reduce;
      note_peak(draft.footprints[i].at(std::min<int64_t>(1, own.count)),
                draft.footprints[i].at(micro_batch), is_op ? step.id : program_.slots[step.id].op);
    }
    live_ -= round.bucket_workspace;
    // Costs are those of the global batch, as if all processes cut their rows as this one does.
    const int64_t cuts = own.count > 0 ? (own.count - 1) / micro_batch * sweep.rows / own.count : 0;
    plan_.work += draft.work;
    plan_.cost += draft.traffic + static_cast<double>(cuts + 1) * draft.overhead;
    plan_.sweeps.push_back({sweep.rows, micro_batch, sweep.cause, {}, own});
  }

  int64_t choose_micro_batch(const Draft& draft, int64_t rows) const {
    if (const auto found = fixed_.find(draft.sweep.rows); found != fixed_.end()) {
      return found->second;
    }
    auto most = static_cast<double>(rows);
    for (const Footprint footprint : draft.footprints) {
      const double room = static_cast<double>(limits_.bytes - live_) - footprint.fixed;
      if (footprint.per_row * most > kFill * room) {
        most = footprint.per_row > 0 ? kFill * room / footprint.per_row : 1;
      }
    }
    const int64_t fitting = std::max<int64_t>(1, static_cast<int64_t>(std::max(most, 1.0)));
    if (limits_.micro_batch <= fitting) {
      return limits_.micro_batch;
    }
    // The same number of micro-batches, evened out.
    const int64_t pieces = (rows + fitting - 1) / fitting;
    return (rows + pieces - 1) / pieces;
  }

  void release_used() {
    const size_t step = plan_.steps.size() - 1;
    for (const Use use : uses_[stage_]) {
      const Slot& slot = program_.slots[use.slot];
      State& state = states_[use.slot];
      if (use.wait == kNever) {
        plan_.steps[step].dying.push_back(use.slot);
        resize(use.slot, 0);
      } else if (spill_wholes_ && use.wait >= 2 && state.bytes >= kSmallestSpill && !slot.split &&
                 !slot.is_root && !slot.type().opaque) {
        plan_.spilled_bytes += std::exchange(state.was_written, true) ? 0 : slot.bytes;
        move_over_disk(Action::Spill, use.slot);
      }
    }
  }

  const Program& program_;
  const Schedule& schedule_;
  const std::vector<OpCost>& costs_;
  const std::vector<Draft>& drafts_;
  bool spill_wholes_;
  const Limits& limits_;
  MicroBatches fixed_;
  std::vector<State> states_;
  /// For each stage, the slots that it reads or makes.
  std::vector<std::vector<Use>> uses_;
  size_t stage_ = 0;
  int64_t live_ = 0;
  Plan plan_;
};

MicroBatches smallest_micro_batches(const Plan& plan) {
  MicroBatches smallest;
  for (const Sweep& sweep : plan.sweeps) {
    int64_t& size = smallest.try_emplace(sweep.rows, sweep.micro_batch).first->second;
    size = std::min(size, sweep.micro_batch);
  }
  return smallest;
}

}  // namespace

bool is_better(const Plan& plan, const Plan& other) {
  return other.fits ? plan.fits && plan.cost < other.cost : plan.least_bytes < other.least_bytes;
}

Plan assemble(const std::shared_ptr<const Program>& program, const Schedule& schedule,
              const std::vector<OpCost>& costs, const Retention& retention, const Limits& limits) {
  std::vector<Draft> drafts = draft_sweeps(*program, schedule, costs, retention);
  const auto plan_with = [&](bool spill_wholes) {
    const Assembler assembler(*program, schedule, costs, drafts, spill_wholes, limits);
    Plan free = Assembler(assembler).run({});
    if (program->has_ties) {  // See Note [Ties].
      return Assembler(assembler).run(smallest_micro_batches(free));
    }
    return free;
  };
  Plan plan = plan_with(false);
  if (limits.may_spill) {
    Plan spilling = plan_with(true);
    if (is_better(spilling, plan)) {
      plan = std::move(spilling);
    }
  }
  for (size_t index = 0; index < drafts.size(); ++index) {
    plan.sweeps[index].steps = std::move(drafts[index].sweep.steps);
  }
  plan.program = program;
  for (OpId id = 0; id < std::ssize(costs); ++id) {
    plan.plain_work += program->ops[id].kind == Op::Kind::Compute ? costs[id].work : 0;
  }
  return plan;
}

}  // namespace wholebatch::plan
