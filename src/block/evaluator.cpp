#include "block/evaluator.h"

#include <unordered_set>

#include "block/deliveries.h"
#include "block/survivors.h"

namespace wholebatch {
namespace {

/// The graph is compacted when at least half of its values, and this many, are finished with.
constexpr int64_t kLeastFinished = 512;

}  // namespace

std::vector<at::Tensor> Evaluator::read(const Values& values, const std::string& cause,
                                        const std::function<Values()>& due) {
  return peers_ != nullptr
             ? dist::read_jointly(*peers_, *this, values, cause, values_of(storages_.live()), due)
             : read_and_hold(values, cause, due);
}

Evaluator::Outcome Evaluator::finish(std::vector<Values> choices, bool rehearse, Targets targets) {
  has_finished_work_ = false;
  targets_ = std::move(targets);
  return peers_ != nullptr ? dist::finish_jointly(*peers_, *this, choices, rehearse)
                           : finish_first(std::move(choices), trace_.effects(), rehearse);
}

std::vector<at::Tensor> Evaluator::read_and_hold(const Values& values, const std::string& cause,
                                                 const std::function<Values()>& due) {
  const run::Relief none;  // A plan counts on the spares that it starts from.
  has_finished_work_ = false;
  std::optional<Read> read;
  std::vector<at::Tensor> data;
  for (bool may_leave_spares = true; !read;) {
    release_unreachable(values);
    read = plan_read(values, due, may_leave_spares);
    try {
      data = read ? launch(read->evaluation, cause, /*rehearse=*/false) : data;
    } catch (const BudgetError&) {
      if (!held_.drop_spares() && (!read || read->spares.empty())) {
        throw;
      }
      may_leave_spares = false;
      read.reset();
    }
  }
  std::erase_if(trace_.effects(),
                [&](ir::NodeId id) { return std::ranges::binary_search(read->effects, id); });
  hold_results(*read, values.size(), data);
  data.resize(values.size());
  const int64_t reachable = std::ranges::count(release_unreachable(), true);
  if (!read->leaves_all && !read->spares.empty()) {
    held_.drop_spares(spare_room());
  }
  held_.spill_most();
  has_finished_work_ = peers_ == nullptr && trace_.graph().value_count() - reachable >=
                                                std::max(reachable, kLeastFinished);
  return data;
}

std::vector<at::Tensor> Evaluator::read_once(const Values& values, const std::string& cause) {
  Evaluation evaluation = prepare(values, {});
  return launch(evaluation, cause, /*rehearse=*/false);
}

Evaluator::Outcome Evaluator::finish_first(std::vector<Values> choices,
                                           std::span<const ir::NodeId> effects, bool rehearse) {
  const run::Relief none;
  release_unreachable();
  const auto prepare_choice = [&](size_t choice) {
    Values roots = choices[choice];
    std::unordered_set<ir::ValueId> seen;
    for (ir::ValueId& id : roots) {
      id = seen.insert(id).second ? id : trace_.add_copy(id);
    }
    Evaluation prepared = prepare(std::move(roots), effects);
    deliver_to(targets_, prepared, trace_);
    return prepared;
  };
  Outcome outcome;
  Evaluation evaluation = prepare_choice(0);
  if (!held_.spares().empty()) {
    try {
      if (launcher_.try_to_fit(evaluation) && !is_cheaper_without_spares(evaluation)) {
        outcome.data = launch(evaluation, "", rehearse);
        held_.clear();
        return outcome;
      }
    } catch (const BudgetError&) {
      if (has_delivered()) {
        throw;
      }
    }
    held_.drop_spares();
    evaluation = prepare_choice(0);
  }
  while (choices[outcome.choice] != choices.back() && !launcher_.try_to_fit(evaluation)) {
    do {
      ++outcome.choice;
    } while (choices[outcome.choice] == choices[outcome.choice - 1]);
    evaluation = prepare_choice(outcome.choice);
  }
  outcome.data = launch(evaluation, "", rehearse);
  held_.clear();
  return outcome;
}

bool Evaluator::is_cheaper_without_spares(const Evaluation& evaluation) {
  if (evaluation.plan->sweeps.empty() || !evaluation.targets.empty() || evaluation.limits.fixed ||
      selections_.has_sources()) {
    return false;
  }
  if (held_.spare_bytes() <= spare_room() && !is_costly(*evaluation.plan, evaluation.limits)) {
    return false;  // A second plan would take longer than it could save.
  }
  const Held::WithoutSpares hidden(held_);
  Evaluation other{evaluation.roots, trace_.extract(evaluation.roots, trace_.effects()),
                   evaluation.limits};
  other.limits.bytes = account_.room(/*if_freed=*/held_.spare_bytes());
  return launcher_.try_to_fit(other) && other.plan->cost < evaluation.plan->cost;
}

Evaluation Evaluator::prepare(Values roots, std::span<const ir::NodeId> effects) {
  passes::Extract step = trace_.extract(roots, effects);
  while (selections_.forget_stale(step)) {
    step = trace_.extract(roots, effects);
  }
  launcher_.claim_workspace(step.graph);
  plan::Limits limits = launcher_.limits_for(roots, effects);
  Evaluation evaluation{std::move(roots), std::move(step), std::move(limits)};
  selections_.constrain(evaluation);
  return evaluation;
}

std::vector<at::Tensor> Evaluator::launch(Evaluation& evaluation, const std::string& cause,
                                          bool rehearse) {
  if (evaluation.repeats_read != Evaluation::Repeats::No && !launcher_.try_to_fit(evaluation)) {
    evaluation.limits.fixed.reset();
    if (evaluation.repeats_read == Evaluation::Repeats::Always &&
        launcher_.try_to_fit(evaluation)) {
      throw Selections::cannot_repeat();
    }
  }
  return launcher_.launch(evaluation, cause, rehearse);
}

Values Evaluator::live() {
  Values values = values_of(storages_.live());
  if (peers_ != nullptr) {
    std::ranges::copy(peers_->wanted(), std::back_inserter(values));
  }
  return values;
}

std::vector<bool> Evaluator::release_unreachable(const Values& also) {
  Values roots = live();
  roots.insert(roots.end(), also.begin(), also.end());
  for (const ir::NodeId effect : trace_.effects()) {
    std::ranges::copy(trace_.graph().operands(effect), std::back_inserter(roots));
  }
  std::vector<bool> reachable = held_.keep_reachable(std::move(roots));
  if (peers_ != nullptr) {
    for (const auto& [global, own] : peers_->own_rows()) {
      reachable[own] = reachable[global];
    }
  }
  for (const ir::ValueId id : shards_ != nullptr ? shards_->offered() : Values()) {
    reachable[id] = true;
  }
  trace_.inputs().retain(reachable);
  return reachable;
}

void Evaluator::release_finished() {
  if (!std::exchange(has_finished_work_, false)) {
    return;
  }
  const std::vector<record::Tracked*> all = storages_.all();
  Values roots = shards_ != nullptr ? shards_->offered() : Values();
  std::ranges::copy(values_of(all), std::back_inserter(roots));
  const Values renumbered = held_.compact_trace(roots);
  if (shards_ != nullptr) {
    shards_->renumber(renumbered);
  }
  for (record::Tracked* tracked : all) {
    for (record::Segment& segment : tracked->segments) {
      segment.value = renumbered[segment.value];
    }
  }
  selections_.renumber(renumbered);
}

}  // namespace wholebatch
