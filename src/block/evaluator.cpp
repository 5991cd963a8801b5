#include "block/evaluator.h"

#include <unordered_set>

#include "block/survivors.h"
#include "plan/cost.h"

namespace wholebatch {
namespace {

/// A read takes the rest of the pending work along if it is at least this share of it. That is
/// what makes `loss.item()` after `backward()` free, where it would cost a second forward pass.
constexpr double kShareWorthJoining = 0.15;
/// The graph is compacted when at least half of its values, and this many, are finished with.
constexpr int64_t kLeastFinished = 512;

double work_of(const ir::Graph& graph) {
  double work = 0;
  for (const ir::NodeId id : graph.nodes()) {
    const ir::Node& node = graph.node(id);
    work += node.kind == ir::Node::Kind::Call ? plan::work_of(*node.signature) : 0;
  }
  return work;
}

Values joined(Values values, const Values& more) {
  std::unordered_set<ir::ValueId> seen(values.begin(), values.end());
  std::ranges::copy_if(more, std::back_inserter(values),
                       [&](ir::ValueId id) { return seen.insert(id).second; });
  return values;
}

}  // namespace

std::vector<at::Tensor> Evaluator::read(const Values& values, const std::string& cause,
                                        const std::function<Values()>& due) {
  return peers_ != nullptr
             ? dist::read_jointly(*peers_, *this, values, cause, values_of(storages_.live()), due)
             : read_and_hold(values, cause, due);
}

Evaluator::Outcome Evaluator::finish(std::vector<Values> choices, bool rehearse) {
  has_finished_work_ = false;
  return peers_ != nullptr ? dist::finish_jointly(*peers_, *this, choices, rehearse)
                           : finish_first(std::move(choices), trace_.effects(), rehearse);
}

std::vector<Values> Evaluator::choices_for(const Values& values, const passes::Extract& bare,
                                           const Values& holdable,
                                           const std::function<Values()>& due) {
  std::vector<Values> choices;
  const bool passes_over_data = trace_.has_batch() ? passes::most_rows(bare.graph) > 0
                                                   : bare.graph.node_count() > bare.leaf_count;
  if (passes_over_data && bare.leaf_count > 0) {
    if (const Values all = joined(values, due()); all.size() > values.size()) {
      const passes::Extract step = trace_.extract(all, {});
      if (work_of(bare.graph) >= kShareWorthJoining * work_of(step.graph)) {
        choices.push_back(joined(all, held_.worth_holding(step, live())));
      }
    }
  }
  choices.push_back(joined(values, holdable));
  choices.push_back(values);
  choices.erase(std::ranges::unique(choices).begin(), choices.end());
  return choices;
}

std::vector<ir::NodeId> Evaluator::effects_within(const passes::Extract& step) {
  std::vector<ir::NodeId> within;
  const auto is_at_hand = [&](ir::ValueId id) {
    const ir::ValueId buffer = trace_.graph().buffer(id);
    return trace_.graph().value(buffer).is_known || step.new_values[buffer] != ir::kNone;
  };
  // Each process has checks of its own, so with peers they all wait for the end.
  std::ranges::copy_if(trace_.effects(), std::back_inserter(within), [&](ir::NodeId id) {
    return peers_ == nullptr && std::ranges::all_of(trace_.graph().operands(id), is_at_hand);
  });
  return within;
}

std::vector<at::Tensor> Evaluator::read_and_hold(const Values& values, const std::string& cause,
                                                 const std::function<Values()>& due) {
  has_finished_work_ = false;
  forget_unreachable(values);
  Selections::Sources sources = selections_.sources_of_read(values);
  const passes::Extract bare = trace_.extract(values, {});
  const Values holdable = held_.worth_holding(bare, live());
  // Peers plan together, and might not agree on whether to try micro-batches that are optional.
  if (sources.values.empty() && peers_ == nullptr) {
    sources = selections_.possible_sources_of(joined(values, holdable));
  }
  const std::vector<Values> choices = choices_for(values, bare, holdable, due);
  const std::vector<ir::NodeId> effects = effects_within(bare);

  Evaluation evaluation;
  const auto first_that_fits = [&](bool is_cautious) {
    return std::ranges::any_of(choices, [&](const Values& choice) {
      evaluation = prepare(choice, effects);
      if (is_cautious) {  // See Note [Selections that last].
        evaluation.limits.fixed = selections_.micro_batches(sources, bare, evaluation.limits);
      }
      return (!is_cautious && &choice == &choices.back()) || launcher_.try_to_fit(evaluation);
    });
  };
  const bool is_repeatable = !sources.values.empty() && first_that_fits(/*is_cautious=*/true);
  if (!is_repeatable) {
    first_that_fits(/*is_cautious=*/false);
  }
  std::vector<at::Tensor> data = launch(evaluation, cause, /*rehearse=*/false);

  std::erase_if(trace_.effects(),
                [&](ir::NodeId id) { return std::ranges::binary_search(effects, id); });
  const Values unfit = selections_.earlier_sources();
  selections_.note_read(sources, is_repeatable);
  for (size_t i = 0; i < data.size(); ++i) {
    const ir::ValueId id = evaluation.roots[i];
    const bool holds = i >= values.size() || std::ranges::binary_search(holdable, id);
    if (holds && !trace_.graph().value(id).is_known &&
        !(trace_.batch(id) && std::ranges::binary_search(unfit, id))) {
      held_.hold(id, data[i]);
    }
  }
  data.resize(values.size());
  const int64_t reachable = forget_unreachable({});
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
  forget_unreachable({});
  const auto prepare_choice = [&](size_t choice) {
    Values roots = choices[choice];
    std::unordered_set<ir::ValueId> seen;
    for (ir::ValueId& id : roots) {
      id = seen.insert(id).second ? id : trace_.add_copy(id);
    }
    return prepare(std::move(roots), effects);
  };
  Outcome outcome;
  Evaluation evaluation = prepare_choice(0);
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

int64_t Evaluator::forget_unreachable(const Values& also) {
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
  trace_.inputs().retain(reachable);
  return std::ranges::count(reachable, true);
}

void Evaluator::release_finished() {
  if (!std::exchange(has_finished_work_, false)) {
    return;
  }
  const std::vector<record::Tracked*> all = storages_.all();
  const Values renumbered = held_.compact_trace(values_of(all));
  for (record::Tracked* tracked : all) {
    for (record::Segment& segment : tracked->segments) {
      segment.value = renumbered[segment.value];
    }
  }
  selections_.renumber(renumbered);
}

}  // namespace wholebatch
