#include "plan/plan.h"

#include <array>

namespace wholebatch::plan {
namespace {

std::string details_of(const Program& program, Step step, const Lines& lines) {
  const auto describe = [&](SlotId id) {
    const Slot& slot = program.slots[id];
    return " $" + std::to_string(id) + ir::to_string(slot.type().geometry.sizes) + " " +
           std::to_string(slot.type().geometry.bytes()) + " B";
  };
  if (!step.runs_op()) {
    return describe(step.id);
  }
  std::string text;
  for (const SlotId input : program.inputs[step.id]) {
    text += " $" + std::to_string(input);
  }
  text += " ->";
  for (const SlotId slot : program.results(step.id)) {
    text += describe(slot);
  }
  const Op& op = program.ops[step.id];
  const std::string line = op.kind == Op::Kind::Output ? "" : lines(op.sources[0]);
  return line.empty() ? text : text + "  " + line;
}

std::string describe(const Program& program, Step step, const Lines& lines) {
  static constexpr std::array kActions{"run", "reduce", "sweep", "keep", "load", "spill", "fetch"};
  static constexpr std::array kKinds{"leaf",   "compute", "view",  "local",
                                     "gather", "term",    "total", "output"};
  const Op& op = step.runs_op() ? program.ops[step.id] : program.producer(step.id);
  return std::string(kActions.at(static_cast<size_t>(step.action))) + " " +
         (op.signature != nullptr ? op.signature->name : kKinds.at(static_cast<size_t>(op.kind))) +
         (lines ? details_of(program, step, lines) : "") + "\n";
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as sweeps nest
std::string describe(const Plan& plan, const Lines& lines, const std::string& indent) {
  ScriptWriter writer = plan.writer();
  std::string text;
  for (const Step step : plan.script.steps) {
    if (step.action != Step::Action::Sweep) {
      text += indent + describe(*plan.program, step, lines);
      continue;
    }
    const Sweep& sweep = plan.sweeps[step.id];
    text += indent + "sweep " + std::to_string(sweep.rows) + " by " +
            std::to_string(sweep.micro_batch) + "\n";
    if (sweep.body) {
      text += describe(*sweep.body->plan, lines, indent + "  ");
      continue;
    }
    const Script script = writer.write(step.id);
    for (const Step inner : script.steps) {
      text += indent + "  " + describe(*plan.program, inner, lines);
    }
  }
  return text;
}

}  // namespace

bool Plan::cuts_batch_alone() const {
  return std::ranges::all_of(sweeps, [&](const Sweep& sweep) {
    return program->axes[sweep.axis].is_batch && !sweep.body;
  });
}

std::string to_string(const Plan& plan, const Lines& lines) { return describe(plan, lines, ""); }

}  // namespace wholebatch::plan
