#include "plan/assemble.h"

#include <cmath>

#include "plan/footprint.h"
#include "plan/ledger.h"

namespace wholebatch::plan {
namespace {

using Action = Step::Action;

/// Micro-batches are sized for this share of the room, since an allocator cannot pack perfectly.
constexpr double kFill = 0.9;
/// An axis that the planner has chosen is not cut into pieces that take less than this. They would
/// lower the floor by little, and make the step many times slower.
constexpr double kLeastPieceBytes = 1 << 16;

/// A sweep is cut finer than the budget needs only while its calls cost less than this share of it.
constexpr double kMostOverhead = 0.03;

/// The same number of micro-batches, evened out.
int64_t evened(int64_t rows, int64_t most) {
  const int64_t pieces = (rows + most - 1) / most;
  return (rows + pieces - 1) / pieces;
}

/// Writes a plan's script, and surveys its sweeps on the way.
class Sequencer {
 public:
  Sequencer(const Problem& problem, Plan& plan)
      : problem_(problem),
        program_(*problem.program),
        plan_(plan),
        writer_(plan.writer()),
        surveyor_(problem),
        lives_(program_.slots.size()) {
    for (const SlotId id : program_.slot_ids()) {
      lives_[id].on_disk = lives_[id].was_written = program_.slots[id].is_spilled;
    }
  }

  /// Returns the demand of each sweep, or nothing if the cost passes the limit.
  std::optional<std::vector<Demand>> run(const Retention& retention, double cost_limit) && {
    auto spilled = retention.spilled.begin();
    const std::vector<int32_t> last_reads = find_last_reads(retention);
    std::multimap<int32_t, OpId> delayed;
    for (int32_t index = 0; const Stage stage : retention.stages) {
      if (stage.sweep != kNone) {
        add_sweep(stage.sweep);
      } else if (const auto leaves = program_.overwritten.find(stage.op);
                 leaves != program_.overwritten.end()) {  // See Note [Deliveries].
        int32_t after = index;
        std::ranges::for_each(leaves->second,
                              [&](SlotId id) { after = std::max(after, last_reads[id]); });
        delayed.emplace(after, stage.op);
      } else {
        add_op(stage.op);
      }
      while (!delayed.empty() && delayed.begin()->first == index) {
        add_op(delayed.extract(delayed.begin()).mapped());
      }
      for (; spilled != retention.spilled.end() && spilled->after == index; ++spilled) {
        spill(spilled->slot);
      }
      if (cost_ > cost_limit) {
        return std::nullopt;
      }
      ++index;
    }
    std::ranges::for_each(program_.roots, [&](SlotId id) { fetch(program_.slots[id].buffer); });
    for (const SlotId id : program_.slot_ids()) {
      if (!program_.slots[id].is_root) {
        end_life(id);
      }
    }
    std::ranges::sort(deaths_, std::greater<>());
    for (int32_t index = 0; index < std::ssize(plan_.script.steps); ++index) {
      plan_.script.dying.open();
      for (; !deaths_.empty() && deaths_.back().first == index; deaths_.pop_back()) {
        plan_.script.dying.append(deaths_.back().second);
      }
    }
    return std::move(demands_);
  }

 private:
  /// From the step that makes a slot to the last that reads it.
  struct Life {
    int32_t last_step = kNone;
    bool on_disk = false;
    bool was_written = false;
  };

  /// For each slot, the last stage that reads it. Only deliveries ask.
  std::vector<int32_t> find_last_reads(const Retention& retention) {
    if (program_.overwritten.empty()) {
      return {};
    }
    std::vector<int32_t> last_reads(program_.slots.size(), kNone);
    for (int32_t index = 0; const Stage stage : retention.stages) {
      const std::vector<Step> steps = stage.sweep != kNone
                                          ? writer_.write(stage.sweep).steps
                                          : std::vector<Step>{{Action::Run, stage.op}};
      for (const Step step : steps) {
        for (const SlotId input :
             step.runs_op() ? program_.inputs[step.id] : std::span<const SlotId>()) {
          last_reads[input] = index;
        }
      }
      ++index;
    }
    return last_reads;
  }

  int32_t add_step(Action action, int32_t id) {
    plan_.script.steps.push_back({action, id});
    return static_cast<int32_t>(plan_.script.steps.size()) - 1;
  }

  void end_life(SlotId id) {
    if (const Life life = std::exchange(lives_[id], {}); life.last_step != kNone) {
      deaths_.emplace_back(life.last_step, id);
    }
  }

  void begin_life(SlotId id, int32_t step) {
    end_life(id);
    lives_[id].last_step = step;
  }

  void fetch(SlotId id) {
    if (std::exchange(lives_[id].on_disk, false)) {
      add_step(Action::Fetch, id);
    }
  }

  void spill(SlotId id) {
    Life& life = lives_[id];
    life.last_step = add_step(Action::Spill, id);
    life.on_disk = true;
    plan_.spilled_bytes += std::exchange(life.was_written, true) ? 0 : program_.slots[id].bytes;
  }

  void add_op(OpId id) {
    const auto inputs =
        program_.ops[id].kind == Op::Kind::Total ? std::span<const SlotId>() : program_.inputs[id];
    std::ranges::for_each(inputs, [&](SlotId input) { fetch(input); });
    const int32_t step = add_step(Action::Run, id);
    std::ranges::for_each(inputs, [&](SlotId input) { lives_[input].last_step = step; });
    std::ranges::for_each(program_.results(id), [&](SlotId slot) { begin_life(slot, step); });
    cost_ += problem_.costs[id].work + problem_.costs[id].overhead;
  }

  void add_sweep(int32_t index) {
    const Script script = writer_.write(index);
    const auto for_reads = [&](auto read) {
      for (const Step step : script.steps) {
        if (step.arrives()) {
          read(step.id);
        }
        for (const SlotId input :
             step.runs_op() ? program_.inputs[step.id] : std::span<const SlotId>()) {
          if (!program_.slots[input].split) {
            read(input);
          }
        }
      }
    };
    for_reads([&](SlotId id) { fetch(id); });
    const int32_t sweep = add_step(Action::Sweep, index);
    for_reads([&](SlotId id) { lives_[id].last_step = sweep; });
    for (const Step step : script.steps) {
      if (step.action == Action::Keep || step.action == Action::Spill) {
        begin_life(step.id, sweep);
      } else if (step.runs_op() && program_.ops[step.id].kind == Op::Kind::Gather) {
        begin_life(program_.ops[step.id].first_result, sweep);
      }
      if (step.action == Action::Spill) {
        const Slot& slot = program_.slots[step.id];
        plan_.spilled_bytes +=
            slot.type().geometry.bytes() / slot.split.rows * problem_.own(slot.split.rows).count;
      }
    }
    const Demand& demand = demands_.emplace_back(surveyor_.survey(script));
    cost_ += demand.work + demand.traffic + demand.overhead;
  }

  const Problem& problem_;
  const Program& program_;
  Plan& plan_;
  ScriptWriter writer_;
  Surveyor surveyor_;
  std::vector<Life> lives_;
  std::vector<std::pair<int32_t, SlotId>> deaths_;
  std::vector<Demand> demands_;
  double cost_ = 0;
};

/// Walks a plan's script with the values that wait, and sizes each sweep for what they leave.
class Measurer {
 public:
  Measurer(const Problem& problem, const std::vector<Demand>& demands, const Limits& limits,
           const Goal& goal, const Nester& nester, Plan& plan)
      : problem_(problem),
        program_(*problem.program),
        demands_(demands),
        limits_(limits),
        goal_(goal),
        nester_(nester),
        plan_(plan),
        ledger_(problem, plan) {}

  /// Returns whether the plan meets its goal.
  bool run(const Sizer& sizer) && {
    plan_.sweeps.clear();
    plan_.phases.clear();
    plan_.least_bytes = plan_.peak_bytes = 0;
    plan_.cost = plan_.work = 0;
    if (nester_) {  // Bodies take long to plan, and cannot lower this.
      plan_.least_bytes = most_waiting_bytes();
      if (plan_.least_bytes > most_bytes()) {
        return false;
      }
    }
    for (index_ = 0; index_ < std::ssize(plan_.script.steps); ++index_) {
      const Step step = plan_.script.steps[index_];
      const bool is_sweep = step.action == Action::Sweep;
      if (is_sweep || plan_.phases.empty() || plan_.phases.back().is_sweep) {
        plan_.phases.push_back({.is_sweep = is_sweep});
      }
      ledger_.begin(index_);
      if (is_sweep) {
        add_sweep(step.id, sizer);
      } else if (step.runs_op()) {
        add_op(step.id);
      } else {
        note_peak(0);
        add_cost(static_cast<double>(program_.slots[step.id].bytes) /
                 device_of(program_.device).spill_bytes_per_second);
      }
      if (plan_.least_bytes > most_bytes() || plan_.cost > goal_.cost) {
        return false;
      }
      ledger_.end(index_);
    }
    return true;
  }

 private:
  int64_t most_bytes() const { return goal_.less_than ? *goal_.less_than - 1 : limits_.bytes; }

  int64_t most_waiting_bytes() const {
    Ledger ledger(problem_, plan_);
    int64_t most = 0;
    for (int32_t index = 0; index < std::ssize(plan_.script.steps); ++index) {
      ledger.begin(index);
      most = std::max(most, ledger.bytes());
      ledger.end(index);
    }
    return most;
  }

  void add_cost(double cost, double work = 0) {
    plan_.cost += cost;
    plan_.work += work;
    plan_.phases.back().cost += cost;
  }

  void note_peak(int64_t extra, int32_t inner_step = kNone) {
    const int64_t bytes = ledger_.bytes() + extra;
    if (bytes > plan_.peak_bytes || plan_.peak_step == kNone) {
      plan_.peak_bytes = bytes;
      plan_.peak_step = index_;
      plan_.peak_inner_step = inner_step;
    }
    plan_.least_bytes = std::max(plan_.least_bytes, bytes);
    Phase& phase = plan_.phases.back();
    phase.held_bytes = std::max(phase.held_bytes, ledger_.bytes());
    phase.peak_bytes = std::max(phase.peak_bytes, bytes);
  }

  void add_op(OpId id) {
    const Op& op = program_.ops[id];
    reusable_.clear();
    std::ranges::copy_if(plan_.script.dying[index_], std::back_inserter(reusable_),
                         [&](SlotId slot) { return ledger_.bytes(slot) > 0; });
    if (op.kind == Op::Kind::Total) {
      const Slot& total = program_.slots[op.first_result];
      note_peak(total.accumulator_bytes() > total.bytes ? total.bytes : 0);
    } else {
      note_peak(working_set(program_, id, reusable_));
    }
    const OpCost cost = problem_.costs[id];
    add_cost(cost.work + cost.overhead, op.kind == Op::Kind::Compute ? cost.work : 0);
  }

  static std::pair<int64_t, int32_t> peak_of(const Demand& demand, int64_t micro_batch) {
    const auto& [footprint, step] = *std::ranges::max_element(
        demand.peaks, {}, [&](const auto& peak) { return peak.first.at(micro_batch); });
    return {static_cast<int64_t>(std::ceil(footprint.at(micro_batch))), step};
  }

  void add_sweep(int32_t index, const Sizer& sizer) {
    const Demand& demand = demands_[index];
    const Sharing::Workspace workspace = problem_.workspace[index];
    Sweep& sweep = plan_.sweeps.emplace_back();
    sweep.axis = program_.ops[problem_.schedule->sweeps[index][0]].axis;
    sweep.rows = demand.rows;
    sweep.own = problem_.own(demand.rows);
    note_peak(workspace.at_end);
    const int64_t taken = ledger_.bytes() + workspace.during;
    int64_t priced = 0;
    if (sweep.own.count > 0) {
      const int64_t given = sizer ? sizer(sweep.rows) : 0;
      priced = sweep.micro_batch = given > 0 ? given : choose_micro_batch(sweep, demand, taken);
      sweep.micro_batch = given > 0 ? given : sized_for_cache(sweep, demand);
    }
    const auto [bytes, step] = peak_of(demand, std::min(sweep.micro_batch, sweep.own.count));
    // In the search for the floor, only a sweep that would raise it is worth nesting.
    const int64_t allowed = goal_.less_than ? plan_.least_bytes : limits_.bytes;
    if (nester_ && priced == 1 && !program_.axes[sweep.axis].slides &&
        (sizer || taken + bytes > allowed) && nest(index, demand, workspace.during, bytes)) {
      return;
    }
    note_peak(workspace.during + bytes, step);
    // Costs are those of the global batch, as if all processes cut their rows as this one does.
    const int64_t own = sweep.own.count;
    const int64_t cuts = own > 0 ? (own - 1) / priced * sweep.rows / own : 0;
    add_cost(demand.work + demand.traffic + static_cast<double>(cuts + 1) * demand.overhead,
             demand.work + static_cast<double>(cuts + 1) * demand.local_work);
  }

  int64_t choose_micro_batch(const Sweep& sweep, const Demand& demand, int64_t taken) const {
    const int64_t rows = sweep.own.count;
    const bool is_batch = program_.axes[sweep.axis].is_batch;
    const double steepest = std::max(1.0, demand.peaks.front().first.per_row);
    const int64_t least =
        is_batch && !limits_.is_longer_than_batch(sweep.rows)
            ? 1
            : std::clamp<int64_t>(std::llround(kLeastPieceBytes / steepest), 1, rows);
    if (goal_.less_than) {
      return least;
    }
    auto most = static_cast<double>(rows);
    for (const auto& [footprint, step] : demand.peaks) {
      const double room = static_cast<double>(limits_.bytes - taken) - footprint.fixed;
      if (footprint.per_row * most > kFill * room) {
        most = footprint.per_row > 0 ? kFill * room / footprint.per_row : 1;
      }
    }
    const int64_t fitting = std::max(least, static_cast<int64_t>(std::max(most, 1.0)));
    if (const int64_t cap = limits_.most_at_once(sweep.rows); is_batch && cap <= fitting) {
      return cap;
    }
    return evened(rows, fitting);
  }

  /// No more than the sweep has. The cost model knows no caches, and prices the larger size.
  int64_t sized_for_cache(const Sweep& sweep, const Demand& demand) const {
    const double cache = device_of(program_.device).cache_bytes;
    if (cache == 0 || limits_.micro_batch != INT64_MAX || sweep.micro_batch <= 1) {
      return sweep.micro_batch;
    }
    const double cached = cache / std::max(1.0, demand.peaks.front().first.per_row);
    const double cheap = static_cast<double>(sweep.rows) * demand.overhead /
                         (kMostOverhead * (demand.work + demand.traffic));
    const double rows = std::ceil(std::max({cached, cheap, 1.0}));
    return rows < static_cast<double>(sweep.micro_batch)
               ? evened(sweep.own.count, static_cast<int64_t>(rows))
               : sweep.micro_batch;
  }

  /// Gives the newest sweep a body, if there is one that serves. See Note [Nesting].
  bool nest(int32_t index, const Demand& demand, int64_t workspace, int64_t flat_bytes) {
    Sweep& sweep = plan_.sweeps.back();
    if (!writer_) {
      writer_.emplace(plan_.writer());
    }
    const int64_t taken = ledger_.bytes() + workspace;
    const auto body =
        nester_(writer_->write(index),
                goal_.less_than ? std::nullopt : std::optional(limits_.bytes - taken));
    if (!body || (goal_.less_than && body->least_bytes >= flat_bytes)) {
      return false;
    }
    sweep.body = body;
    const Plan& inner = *body->plan;
    const auto rows = static_cast<double>(sweep.rows);
    note_peak(workspace + body->input_bytes + inner.peak_bytes);
    plan_.least_bytes = std::max(plan_.least_bytes, taken + body->least_bytes);
    // A body is never cheaper than the row that it stands for.
    const double repeated = std::max(0.0, inner.cost - inner.plain_work);
    const double once = demand.work + rows * demand.local_work;
    const double work = inner.plain_work > 0 ? once * inner.work / inner.plain_work : 0;
    add_cost(demand.work + demand.traffic + rows * (demand.overhead + repeated), work);
    return true;
  }

  const Problem& problem_;
  const Program& program_;
  const std::vector<Demand>& demands_;
  const Limits& limits_;
  const Goal& goal_;
  const Nester& nester_;
  Plan& plan_;
  Ledger ledger_;
  std::optional<ScriptWriter> writer_;
  std::vector<SlotId> reusable_;
  int32_t index_ = 0;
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

std::optional<Plan> assemble(const Problem& problem, const Retention& retention,
                             const Limits& limits, const Goal& goal, const Nester& nester,
                             const Sizer& sizer) {
  Plan plan{.program = problem.program, .schedule = problem.schedule, .stored = retention.stored};
  plan.plain_work = problem.plain_work;
  const auto demands = Sequencer(problem, plan).run(retention, goal.cost);
  const auto measure = [&](const Sizer& sizes) {
    return Measurer(problem, *demands, limits, goal, nester, plan).run(sizes);
  };
  if (!demands || !measure(sizer)) {
    return std::nullopt;
  }
  if (problem.program->must_cut_alike) {  // See Note [Ties].
    const MicroBatches smallest = smallest_micro_batches(plan);
    if (!measure([&](int64_t rows) { return smallest.at(rows); })) {
      return std::nullopt;
    }
  }
  for (const Sweep& sweep : plan.sweeps) {
    plan.spilled_bytes += sweep.body ? sweep.body->plan->spilled_bytes * sweep.own.count : 0;
  }
  plan.fits = !goal.less_than;
  return plan;
}

}  // namespace wholebatch::plan
