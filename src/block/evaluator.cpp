#include "block/evaluator.h"

#include <mutex>
#include <ranges>
#include <unordered_set>

#include "aten/internals.h"
#include "block/peers.h"
#include "plan/cost.h"
#include "plan/planner.h"

namespace wholebatch {
namespace {

using Values = Evaluator::Values;

/// A read takes the rest of the pending work along if it is at least this share of it. That is
/// what makes `loss.item()` after `backward()` free, where it would cost a second forward pass.
constexpr double kShareWorthJoining = 0.15;
/// With `spill=`, held values may take this share of the budget.
constexpr int64_t kHeldShare = 8;

double work_of(const plan::Subgraph& subgraph) {
  double work = 0;
  for (const ir::NodeId id : subgraph.nodes()) {
    work += plan::work_of(*subgraph.graph().node(id).signature);
  }
  return work;
}

Values joined(Values values, const Values& more) {
  std::unordered_set<ir::ValueId> seen(values.begin(), values.end());
  std::ranges::copy_if(more, std::back_inserter(values),
                       [&](ir::ValueId id) { return seen.insert(id).second; });
  return values;
}

/// Cached plans that took more memory than predicted, so that later steps need not find out again.
class Overruns {
 public:
  static Overruns& get() {
    static Overruns overruns;
    return overruns;
  }

  void add(const std::shared_ptr<const plan::Plan>& plan, int64_t limit, int64_t needed) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [](const Entry& entry) { return entry.plan.expired(); });
    entries_.push_back({plan, limit, needed});
  }

  /// What the plan was found to need, if that was under at least this limit.
  std::optional<int64_t> find(const std::shared_ptr<const plan::Plan>& plan, int64_t limit) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.plan.lock() == plan && limit <= entry.limit;
    });
    return found == entries_.end() ? std::nullopt : std::optional(found->needed);
  }

 private:
  struct Entry {
    std::weak_ptr<const plan::Plan> plan;
    int64_t limit;
    int64_t needed;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace

std::vector<at::Tensor> Evaluator::read(const Values& values, const std::string& cause,
                                        const std::function<Values()>& due) {
  return peers_ != nullptr ? read_with_peers(values, cause, due)
                           : read_and_hold(values, cause, due);
}

Evaluator::Outcome Evaluator::finish(std::vector<Values> choices, bool rehearse) {
  return peers_ != nullptr ? finish_with_peers(choices, rehearse)
                           : finish_first(std::move(choices), trace_.effects(), rehearse);
}

std::vector<at::Tensor> Evaluator::read_and_hold(const Values& values, const std::string& cause,
                                                 const std::function<Values()>& due) {
  forget_unreachable(values);
  const ir::Graph& graph = trace_.graph();
  const plan::Subgraph bare(graph, values);
  std::vector<Values> choices;
  if (bare.most_rows() > 0 && !bare.leaves().empty()) {
    const Values all = joined(values, due());
    const plan::Subgraph subgraph(graph, all);
    if (all.size() > values.size() && work_of(bare) >= kShareWorthJoining * work_of(subgraph)) {
      choices.push_back(joined(all, worth_holding(subgraph)));
    }
  }
  const Values holdable = worth_holding(bare);
  choices.push_back(joined(values, holdable));
  choices.push_back(values);

  Evaluation evaluation = prepare(choices[0], {});
  for (size_t i = 1; i < choices.size() && !fits(evaluation); ++i) {
    evaluation = prepare(choices[i], {});
  }
  std::vector<at::Tensor> data = run(evaluation, cause);
  for (size_t i = 0; i < data.size(); ++i) {
    const ir::ValueId id = evaluation.roots[i];
    const bool holds = i >= values.size() || std::ranges::find(holdable, id) != holdable.end();
    if (holds && !graph.value(id).is_known) {
      held_[id] = {data[i], nullptr};
      trace_.graph().set_known(id, true);
    }
  }
  data.resize(values.size());
  forget_unreachable({});
  spill_held(account_.budget() / kHeldShare);
  return data;
}

Evaluator::Outcome Evaluator::finish_first(std::vector<Values> choices,
                                           std::span<const ir::NodeId> effects, bool rehearse) {
  forget_unreachable({});
  const auto prepare_choice = [&](size_t choice) {
    std::unordered_set<ir::ValueId> seen;
    for (ir::ValueId& id : choices[choice]) {
      id = seen.insert(id).second ? id : trace_.add_copy(id);
    }
    return prepare(std::move(choices[choice]), effects);
  };
  Outcome outcome;
  Evaluation evaluation = prepare_choice(0);
  while (outcome.choice + 1 < choices.size() && !fits(evaluation)) {
    evaluation = prepare_choice(++outcome.choice);
  }
  if (rehearse && evaluation.plan->fits) {
    reporter_.note_whole_ops(evaluation.subgraph);
    reporter_.note_evaluation(evaluation, "", account_.spent());
  } else {
    outcome.data = run(evaluation, "");
  }
  for (const auto& [id, data] : std::exchange(held_, {})) {
    trace_.graph().set_known(id, false);
  }
  return outcome;
}

Values Evaluator::live() {
  Values values = values_of(storages_.live());
  values.insert(values.end(), wanted_.begin(), wanted_.end());
  return values;
}

void Evaluator::forget_unreachable(const Values& also) {
  const ir::Graph& graph = trace_.graph();
  Values roots = live();
  roots.insert(roots.end(), also.begin(), also.end());
  for (const ir::NodeId effect : trace_.effects()) {
    std::ranges::copy(graph.operands(effect), std::back_inserter(roots));
  }
  std::vector<bool> reachable(graph.value_count());
  while (!roots.empty()) {
    graph.walk(std::exchange(roots, {}), [&](ir::ValueId id) {
      if (reachable[id]) {
        return false;
      }
      if (held_.contains(id) && graph.has_ties(id)) {  // It may have to be made again.
        std::ranges::copy(graph.operands(graph.value(id).node), std::back_inserter(roots));
      }
      reachable[id] = true;
      return true;
    });
  }
  if (peers_ != nullptr) {
    for (const auto& [global, own] : peers_->own_rows()) {
      reachable[own] = reachable[global];
    }
  }
  trace_.inputs().retain(reachable);
  std::erase_if(held_, [&](const auto& entry) { return !reachable[entry.first]; });
}

// See Note [Ties].
bool Evaluator::forget_stale_ties(const plan::Subgraph& subgraph) {
  const ir::Graph& graph = trace_.graph();
  const auto is_stale = [&](ir::ValueId tie) {
    bool stale = false;
    graph.walk(graph.operands(graph.value(graph.buffer(tie)).node), [&](ir::ValueId id) {
      stale |= subgraph.needs(id) && subgraph.split(id);
      return !stale && graph.value(id).is_split;
    });
    return stale;
  };
  Values stale;
  for (const auto& [id, data] : held_) {
    if (graph.has_ties(id) && is_stale(id)) {
      stale.push_back(id);
    }
  }
  for (const ir::ValueId id : stale) {
    held_.erase(id);
    trace_.graph().set_known(id, false);
  }
  return !stale.empty();
}

Values Evaluator::worth_holding(const plan::Subgraph& subgraph) {
  const ir::Graph& graph = trace_.graph();
  Values values;
  graph.walk(live(), [&](ir::ValueId id) {
    const ir::Value& value = graph.value(id);
    const bool holds = subgraph.needs(id) && !value.is_known && !value.batch[0] &&
                       !subgraph.split(id) && graph.buffer(id) == id &&
                       trace_.descent(id) == record::Descent::Data;
    if (holds) {
      values.push_back(id);
    }
    return !holds;
  });
  std::ranges::sort(values);
  return values;
}

// The oldest go first: in an unrolled loop they are the last to be needed again.
void Evaluator::spill_held(int64_t keep) {
  if (!options_.spill) {
    return;
  }
  const KernelScope scope;
  for (auto& [id, data] : std::views::reverse(held_)) {
    if (!data.tensor.defined() || trace_.graph().type(id).opaque ||
        data.tensor.device() != account_.device()) {
      continue;
    }
    const auto bytes = static_cast<int64_t>(data.tensor.nbytes());
    keep -= bytes;
    if (keep < 0) {
      std::shared_ptr<run::Blob> blob = spill()->reserve(bytes);
      blob->write(0, data.tensor);
      data = {at::Tensor(), std::move(blob)};
      trace_.graph().set_known(id, true, /*spilled=*/true);
      reporter_.note_spill(bytes);
    }
  }
}

Evaluation Evaluator::prepare(Values roots, std::span<const ir::NodeId> effects) {
  if (options_.spill == run::kSpillToHost && account_.device().is_cpu()) {
    throw std::invalid_argument(
        "wholebatch: spill=\"host\" moves values off a GPU, and this step runs on the CPU. Name a "
        "folder.");
  }
  plan::Subgraph subgraph(trace_.graph(), roots, effects);
  while (forget_stale_ties(subgraph)) {
    subgraph = plan::Subgraph(trace_.graph(), roots, effects);
  }
  const plan::Limits limits{account_.room(), options_.micro_batch.value_or(INT64_MAX),
                            options_.spill.has_value(), device_code(account_.device()),
                            is_spread(roots, effects) ? peers_->spread() : plan::Spread{}};
  auto plan = plan::cached_plan(subgraph, roots, limits);
  return {std::move(roots), std::move(subgraph), limits, std::move(plan)};
}

bool Evaluator::fits(const Evaluation& evaluation) {
  return evaluation.limits.spread ? peers_->all_agree(evaluation.plan->fits)
                                  : evaluation.plan->fits;
}

run::Spill* Evaluator::spill() {
  if (options_.spill && !spill_) {
    spill_ = run::open_spill(*options_.spill);
  }
  return spill_.get();
}

run::Bindings Evaluator::bind(const plan::Subgraph& subgraph) {
  const KernelScope scope;
  run::Bindings bindings;
  record::Inputs::Checked checked;
  for (const ir::ValueId leaf : subgraph.leaves()) {
    const bool is_own_rows = peers_ != nullptr && peers_->own_rows().contains(leaf);
    const ir::ValueId id = is_own_rows ? peers_->own_rows().at(leaf) : leaf;
    const TensorType type = trace_.type(id);
    if (const auto held = held_.find(id); held != held_.end()) {
      bindings.leaves.push_back(held->second);
    } else if (type.geometry.numel() == 0) {
      bindings.leaves.push_back({allocate(type.geometry, type.element), nullptr});
    } else {
      bindings.leaves.push_back({trace_.inputs().fetch(id, type, checked), nullptr, is_own_rows});
    }
  }
  for (const ir::NodeId id : subgraph.nodes()) {
    bindings.scalars.push_back(trace_.scalars(id));
  }
  return bindings;
}

// See Note [Ties].
void Evaluator::check_cuts(const plan::Plan& plan) {
  if (!plan.program->has_ties) {
    return;
  }
  if (!tied_cuts_are_final_) {
    tied_cuts_.clear();
    for (const plan::Sweep& sweep : plan.sweeps) {
      tied_cuts_[sweep.rows] = sweep.micro_batch;
    }
    return;
  }
  for (const plan::Sweep& sweep : plan.sweeps) {
    const auto found = tied_cuts_.find(sweep.rows);
    const int64_t before = found == tied_cuts_.end() ? sweep.own.count : found->second;
    if (std::min(before, sweep.own.count) != std::min(sweep.micro_batch, sweep.own.count)) {
      throw std::runtime_error(
          "wholebatch: the memory of a maximum or minimum was handed out, as by numpy(), before "
          "its gradient was computed. In other micro-batches, that could miss the element that "
          "was chosen. Hand out a clone(), or do so after the block.");
    }
  }
}

std::vector<at::Tensor> Evaluator::execute(const Evaluation& evaluation,
                                           const run::Bindings& bindings) {
  const plan::Plan& plan = *evaluation.plan;
  check_cuts(plan);
  const auto with = [&](run::Courier* courier) {
    return run::execute(plan, bindings,
                        {account_.memory(), plan.spilled_bytes > 0 ? spill() : nullptr,
                         [&] { frontend_.poll(); }, courier});
  };
  if (evaluation.limits.spread) {
    return peers_->run(plan, account_.device(), with);
  }
  std::vector<at::Tensor> data;
  frontend_.run_unlocked([&] { data = with(nullptr); });
  return data;
}

// Kernel workspace is an estimate. If the allocator refuses, the run has changed nothing, and is
// repeated with a smaller plan. The sequence of plans is fixed, so the result is too.
std::vector<at::Tensor> Evaluator::run(Evaluation& evaluation, const std::string& cause) {
  reporter_.note_whole_ops(evaluation.subgraph);
  if (!evaluation.plan->fits) {
    throw reporter_.does_not_fit(evaluation);
  }
  const run::Bindings bindings = bind(evaluation.subgraph);
  if (evaluation.limits.spread) {
    peers_->compare(evaluation, bindings);
  }
  const int64_t spent = account_.spent();
  const int64_t room = account_.budget() - spent;
  while (true) {
    std::optional<int64_t> needed = Overruns::get().find(evaluation.plan, room);
    std::exception_ptr out_of_memory;
    const run::OverrunWatch watch;
    try {
      if (!needed) {
        std::vector<at::Tensor> data = execute(evaluation, bindings);
        reporter_.note_evaluation(evaluation, cause, spent);
        return data;
      }
    } catch (const run::Overrun& overrun) {
      needed = overrun.needed() - account_.memory().used();
      Overruns::get().add(evaluation.plan, room, *needed);
    } catch (const c10::OutOfMemoryError&) {
      out_of_memory = std::current_exception();
    } catch (const std::exception&) {
      if (!watch.needed()) {
        throw;
      }
      needed = room;
      Overruns::get().add(evaluation.plan, room, room);
    }
    const int64_t failed = evaluation.plan->peak_bytes;
    evaluation.limits.bytes = failed - failed / 4;
    auto smaller = plan::cached_plan(evaluation.subgraph, evaluation.roots, evaluation.limits);
    if (!smaller->fits) {
      evaluation.limits.bytes = smaller->least_bytes;
      smaller = plan::cached_plan(evaluation.subgraph, evaluation.roots, evaluation.limits);
    }
    if (!smaller->fits || smaller->peak_bytes >= failed) {
      if (!needed) {
        std::rethrow_exception(out_of_memory);
      }
      // The run ended at the first allocation that was refused, and more were to come.
      throw account_.error(spent + *needed + *needed / 4, "the kernels' workspace on a single row",
                           "Raise the budget.");
    }
    evaluation.plan = std::move(smaller);
  }
}

}  // namespace wholebatch
