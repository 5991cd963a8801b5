#include "plan/halo.h"

namespace wholebatch::plan {
namespace {

using Action = Step::Action;

Rows hull(Rows a, Rows b) {
  if (a.count == 0 || b.count == 0) {
    return a.count == 0 ? b : a;
  }
  const int64_t begin = std::min(a.begin, b.begin);
  return {begin, std::max(a.end(), b.end()) - begin};
}

/// The factor of a step that sums while it slides, or null.
const Factor* sliding_sum(const Program& program, Step step) {
  if (step.action != Action::Reduce) {
    return nullptr;
  }
  const Op& op = program.ops[step.id];
  const bool slides = op.signature != nullptr && op.signature->rule.slides(op.cut);
  return slides ? &op.signature->rule.factors[op.cut.dim] : nullptr;
}

/// The rows from which a step's core is cut. Zero if it has none.
int64_t core_rows(const Program& program, Step step) {
  if (const Factor* factor = sliding_sum(program, step)) {
    return factor->operands[factor->terms].length;
  }
  if (step.action == Action::Keep || step.action == Action::Spill) {
    return program.slots[step.id].split.rows;
  }
  return step.action == Action::Reduce ? program.ops[step.id].cut.rows : 0;
}

}  // namespace

int64_t rows_of(const Program& program, const Script& script) {
  int64_t fewest = INT64_MAX;
  for (const Step step : script.steps) {
    const int64_t rows = core_rows(program, step);
    fewest = rows > 0 ? std::min(fewest, rows) : fewest;
  }
  if (fewest < INT64_MAX) {
    return fewest;
  }
  // It ends between layers, and no later sweep takes what it makes.
  return program.ops[std::ranges::find_if(script.steps, &Step::runs_op)->id].cut.rows;
}

const std::vector<Cover>& Halos::cover(const Script& script, int64_t rows, Rows micro_batch) {
  covers_.assign(script.steps.size(), {});
  for (size_t index = covers_.size(); index-- > 0;) {
    const Step step = script.steps[index];
    Cover& cover = covers_[index];
    const int64_t length = core_rows(program_, step);
    const int64_t begin = micro_batch.begin * length / rows;
    cover.core = {begin, micro_batch.end() * length / rows - begin};
    if (const Factor* factor = sliding_sum(program_, step)) {
      cover.terms = cover.core;
      cover.core = factor->piece_for(factor->operands[factor->terms], cover.terms);
    }
    if (step.arrives()) {
      cover.made = std::exchange(needs_[step.id], {});
    } else if (step.runs_op() && program_.ops[step.id].kind == Op::Kind::Compute) {
      cover_call(step.id, cover);
    } else {
      Rows& need = needs_[step.runs_op() ? program_.inputs[step.id][0] : step.id];
      need = hull(need, cover.core);
    }
  }
  return covers_;
}

void Halos::cover_call(OpId id, Cover& cover) {
  const Op& op = program_.ops[id];
  const Factor& factor = op.signature->rule.factors[op.cut.dim];
  for (const SlotId slot : program_.results(id)) {
    if (const Rows need = std::exchange(needs_[slot], {}); need.count > 0) {
      cover.made = hull(cover.made, factor.piece_for(factor.results[slot - op.first_result], need));
    }
  }
  const Rows piece = hull(cover.made, cover.core);
  for (int32_t index = 0; const SlotId operand : program_.operands[id]) {
    if (operand != kNone && program_.slots[operand].split) {
      const bool is_terms = index == factor.terms && cover.terms.count > 0 && cover.made.count == 0;
      Rows& need = needs_[program_.slots[operand].buffer];
      need = hull(need, is_terms ? cover.terms : factor.rows_at(factor.operands[index], piece));
    }
    ++index;
  }
}

}  // namespace wholebatch::plan
