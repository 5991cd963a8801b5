#include "plan/plan.h"

#include <array>

namespace wholebatch::plan {
namespace {

std::string describe(const Program& program, const Step& step) {
  static constexpr std::array kActions{"run", "reduce", "sweep", "keep", "load", "spill", "fetch"};
  static constexpr std::array kKinds{"leaf", "compute", "view", "gather", "term", "total"};
  const bool names_op = step.action == Step::Action::Run || step.action == Step::Action::Reduce;
  const Op& op = program.ops[names_op ? step.id : program.slots[step.id].op];
  return std::string(kActions.at(static_cast<size_t>(step.action))) + " " +
         (op.signature != nullptr ? op.signature->name : kKinds.at(static_cast<size_t>(op.kind)));
}

}  // namespace

std::string to_string(const Plan& plan) {
  std::string text;
  for (const Step& step : plan.steps) {
    if (step.action != Step::Action::Sweep) {
      text += describe(*plan.program, step) + "\n";
      continue;
    }
    const Sweep& sweep = plan.sweeps[step.id];
    text +=
        "sweep " + std::to_string(sweep.rows) + " by " + std::to_string(sweep.micro_batch) + "\n";
    for (const Step& inner : sweep.steps) {
      text += "  " + describe(*plan.program, inner) + "\n";
    }
  }
  return text;
}

}  // namespace wholebatch::plan
