#include "plan/ledger.h"

namespace wholebatch::plan {

using Action = Step::Action;

Ledger::Ledger(const Problem& problem, const Plan& plan)
    : problem_(problem),
      program_(*problem.program),
      plan_(plan),
      kept_(problem.schedule->sweeps.size()),
      bytes_(program_.slots.size()),
      is_open_(program_.slots.size()) {
  for (const Stored& stored : plan.stored) {
    if (!stored.spilled) {
      kept_[stored.first].push_back(stored.slot);
    }
  }
}

void Ledger::open_results(OpId id) {
  for (const SlotId slot : program_.results(id)) {
    if (const SlotId total = program_.slots[slot].total; total != kNone) {
      resize(total, program_.slots[total].accumulator_bytes());
      is_open_[total] = true;
    } else if (program_.ops[id].kind == Op::Kind::Gather) {
      resize(slot, program_.slots[slot].bytes);
    }
  }
}

void Ledger::begin(int32_t index) {
  const Step step = plan_.script.steps[index];
  if (step.action == Action::Fetch) {
    resize(step.id, program_.slots[step.id].bytes);
  } else if (step.action == Action::Run) {
    open_results(step.id);
  } else if (step.action == Action::Sweep) {
    std::ranges::for_each(problem_.schedule->sweeps[step.id], [&](OpId id) { open_results(id); });
    std::ranges::for_each(kept_[step.id], [&](SlotId id) { resize(id, problem_.own_bytes(id)); });
  }
}

void Ledger::end(int32_t index) {
  const Step step = plan_.script.steps[index];
  if (step.action == Action::Spill) {
    resize(step.id, 0);
  } else if (step.action == Action::Run) {
    for (const SlotId slot : program_.results(step.id)) {
      resize(slot, program_.slots[slot].bytes);
      is_open_[slot] = false;
    }
  }
  std::ranges::for_each(plan_.script.dying[index], [&](SlotId id) { resize(id, 0); });
}

}  // namespace wholebatch::plan
