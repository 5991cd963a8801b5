#include "plan/script.h"

#include <ranges>
#include <unordered_set>

namespace wholebatch::plan {

namespace {

using Action = Step::Action;

template <class IsFirstSight>
void find_deaths(const Program& program, Script& script, IsFirstSight is_first_sight) {
  std::vector<std::pair<size_t, SlotId>> deaths;
  for (size_t index = script.steps.size(); index-- > 0;) {
    for_pieces(program, script.steps[index], [&](SlotId id, bool) {
      if (is_first_sight(id)) {
        deaths.emplace_back(index, id);
      }
    });
  }
  for (size_t index = 0; index < script.steps.size(); ++index) {
    script.dying.open();
    for (; !deaths.empty() && deaths.back().first == index; deaths.pop_back()) {
      script.dying.append(deaths.back().second);
    }
  }
}

}  // namespace

ScriptWriter::ScriptWriter(const Program& program, const Schedule& schedule,
                           const std::vector<Stored>& stored)
    : program_(program),
      schedule_(schedule),
      stored_(stored),
      first_entry_(program.slots.size(), static_cast<int32_t>(stored.size())),
      cones_(program),
      seen_(program.slots.size()) {
  for (auto entry = static_cast<int32_t>(stored.size()); entry-- > 0;) {
    first_entry_[stored[entry].slot] = entry;
  }
}

const Stored* ScriptWriter::find(SlotId id, int32_t sweep) const {
  for (size_t i = first_entry_[id]; i < stored_.size() && stored_[i].slot == id; ++i) {
    if (stored_[i].first <= sweep && sweep <= stored_[i].last) {
      return &stored_[i];
    }
  }
  return nullptr;
}

Script ScriptWriter::write(int32_t sweep) {
  const Group& barriers = schedule_.sweeps[sweep];
  const auto is_stored = [&](SlotId id) {
    const Stored* stored = find(id, sweep);
    return stored != nullptr && stored->first < sweep;
  };
  Script script;
  ++sight_;
  for (const OpId id : cones_.find(barriers, is_stored)) {
    const bool reduces = program_.ops[id].is_barrier && std::ranges::binary_search(barriers, id);
    const Step run{reduces ? Action::Reduce : Action::Run, id};
    for_pieces(program_, run, [&](SlotId slot, bool is_new) {
      if (is_first_sight(slot) && !is_new) {
        script.steps.push_back({find(slot, sweep)->spilled ? Action::Fetch : Action::Load, slot});
      }
    });
    script.steps.push_back(run);
    for (const SlotId slot : program_.results(id)) {
      if (const Stored* stored = find(slot, sweep); stored != nullptr && stored->first == sweep) {
        script.steps.push_back({stored->spilled ? Action::Spill : Action::Keep, slot});
      }
    }
  }
  ++sight_;
  find_deaths(program_, script, [&](SlotId id) { return is_first_sight(id); });
  return script;
}

void find_dying(const Program& program, Script& script) {
  std::unordered_set<SlotId> seen;
  find_deaths(program, script, [&](SlotId id) { return seen.insert(id).second; });
}

bool can_start_early(const Program& program, Step step) {
  if (step.action != Step::Action::Run) {
    return step.action == Step::Action::Fetch;
  }
  const Signature* signature = program.ops[step.id].signature;
  return signature != nullptr && signature->uploads &&
         !program.slots[program.operands[step.id].back()].split &&
         !program.is_local(program.operands[step.id].back());
}

}  // namespace wholebatch::plan
