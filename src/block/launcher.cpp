#include "block/launcher.h"

#include <mutex>

#include "aten/blas_workspace.h"
#include "aten/internals.h"

namespace wholebatch {
namespace {

/// Cached plans that took more memory than predicted, so that later steps need not find out again.
class Overruns {
 public:
  /// What a plan was found to need. Nothing if the device itself ran out.
  using Needed = std::optional<int64_t>;

  static Overruns& get() {
    static Overruns overruns;
    return overruns;
  }

  void add(const std::shared_ptr<const plan::Plan>& plan, int64_t limit, Needed needed) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const Entry& entry) {
      return entry.plan.expired() || (entry.plan.lock() == plan && entry.limit <= limit);
    });
    entries_.push_back({plan, limit, needed});
  }

  /// Nothing unless the plan has failed under at least this limit.
  std::optional<Needed> find(const std::shared_ptr<const plan::Plan>& plan, int64_t limit) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.plan.lock() == plan && limit <= entry.limit;
    });
    return found == entries_.end() ? std::nullopt : std::optional<Needed>(found->needed);
  }

 private:
  struct Entry {
    std::weak_ptr<const plan::Plan> plan;
    int64_t limit;
    Needed needed;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace

void Launcher::claim_workspace(const ir::Graph& step) const {
  if (!account_.device().is_cpu() && std::ranges::any_of(step.nodes(), [&](ir::NodeId id) {
        return step.node(id).kind == ir::Node::Kind::Call && step.node(id).signature->flops > 0;
      })) {
    claim_blas_workspace(account_.device());
  }
}

plan::Limits Launcher::limits_for(const Values& roots, std::span<const ir::NodeId> effects) const {
  if (options_.spill == run::kSpillToHost && account_.device().is_cpu()) {
    throw std::invalid_argument(
        "wholebatch: spill=\"host\" moves values off a GPU, and this step runs on the CPU. Name a "
        "folder.");
  }
  const bool is_shared = peers_ != nullptr && peers_->shares_any(roots, effects);
  plan::Limits limits{account_.room(), options_.micro_batch.value_or(INT64_MAX),
                      options_.spill.has_value(), device_code(account_.device()),
                      is_shared ? &peers_->spread() : nullptr};
  limits.split_rows = reporter_.split_rows();
  if (peers_ != nullptr && !is_shared) {
    limits.fixed.emplace();  // Each process computes these alone, and all must get the same bits.
  }
  return limits;
}

std::shared_ptr<const plan::Plan> Launcher::plan_for(const Evaluation& evaluation,
                                                     plan::Refusal refusal) const {
  return plan::cached_plan(evaluation.step.graph, evaluation.limits,
                           trace_.dialect(evaluation.step), refusal);
}

bool Launcher::try_to_fit(Evaluation& evaluation) {
  if (evaluation.limits.sharing == nullptr) {
    evaluation.plan = plan_for(evaluation, plan::Refusal::Quick);
    return evaluation.plan->fits;
  }
  const size_t count = plan::has_lean_forms(evaluation.step.graph) ? plan::kForms.size() : 1;
  return std::ranges::any_of(std::span(plan::kForms).first(count), [&](plan::Form form) {
    evaluation.limits.form = form;
    evaluation.plan = plan_for(evaluation, plan::Refusal::Quick);
    return peers_->all_agree(evaluation.plan->fits);
  });
}

run::Bindings Launcher::bind(const passes::Extract& step) {
  const KernelScope scope;
  run::Bindings bindings;
  record::Inputs::Checked checked;
  for (const ir::ValueId leaf : std::span(step.old_values).first(step.leaf_count)) {
    const bool is_own_rows = peers_ != nullptr && peers_->own_rows().contains(leaf);
    const ir::ValueId id = is_own_rows ? peers_->own_rows().at(leaf) : leaf;
    const TensorType type = trace_.type(id);
    if (const run::Data* held = held_.find(id)) {
      bindings.leaves.push_back(*held);
    } else if (type.geometry.numel() == 0) {
      bindings.leaves.push_back({allocate(type.geometry, type.element), nullptr});
    } else {
      bindings.leaves.push_back({trace_.inputs().fetch(id, type, checked), nullptr, is_own_rows});
    }
  }
  bindings.scalars.reserve(step.old_nodes.size());
  for (const ir::NodeId id : step.old_nodes) {
    bindings.scalars.push_back(trace_.scalars(id));
  }
  return bindings;
}

std::vector<at::Tensor> Launcher::execute(const Evaluation& evaluation,
                                          const run::Bindings& bindings) {
  const plan::Plan& plan = *evaluation.plan;
  const auto deliver = [&](int32_t root, const at::Tensor& data) {
    has_delivered_ = true;
    evaluation.targets.at(root).copy_(data);
  };
  const int64_t slack = std::max<int64_t>(0, evaluation.limits.bytes - plan.peak_bytes);
  const auto with = [&](run::Exchange* exchange) {
    return run::execute(plan, bindings,
                        {account_.memory(), plan.spilled_bytes > 0 ? held_.spill() : nullptr,
                         [&] { frontend_.poll(); }, exchange, deliver, remote_, compiler_, slack,
                         evaluation.limits.fixed.has_value()});
  };
  if (evaluation.limits.sharing != nullptr) {
    return peers_->run(plan, account_.device(), with);
  }
  std::vector<at::Tensor> data;
  frontend_.run_unlocked([&] { data = with(nullptr); });
  if (!evaluation.targets.empty()) {
    auto next = std::make_move_iterator(data.begin());
    std::vector<at::Tensor> all(evaluation.roots.size());
    for (int32_t root = 0; root < std::ssize(all); ++root) {
      all[root] = evaluation.targets.contains(root) ? at::Tensor() : *next++;
    }
    return all;
  }
  return data;
}

/// Gives it a plan with a lower peak, if there is one.
bool Launcher::shrink(Evaluation& evaluation) const {
  const int64_t failed = evaluation.plan->peak_bytes;
  evaluation.limits.bytes = failed - failed / 4;
  auto smaller = plan_for(evaluation, plan::Refusal::Explained);
  if (!smaller->fits) {
    evaluation.limits.bytes = smaller->least_bytes;
    smaller = plan_for(evaluation, plan::Refusal::Quick);
  }
  if (!smaller->fits || smaller->peak_bytes >= failed) {
    return false;
  }
  evaluation.plan = std::move(smaller);
  return true;
}

// Kernel workspace is an estimate. If the allocator refuses, the run has changed nothing, and is
// repeated with a smaller plan. The sequence of plans is fixed, so the result is too.
std::vector<at::Tensor> Launcher::launch(Evaluation& evaluation, const std::string& cause,
                                         bool rehearse) {
  if (!evaluation.plan && evaluation.limits.sharing != nullptr &&
      plan::has_lean_forms(evaluation.step.graph)) {
    try_to_fit(evaluation);
  }
  if (!evaluation.plan || !evaluation.plan->fits) {
    evaluation.plan = plan_for(evaluation, plan::Refusal::Explained);
  }
  reporter_.note_whole_ops(evaluation);
  if (!evaluation.plan->fits) {
    throw reporter_.does_not_fit(evaluation);
  }
  if (rehearse) {
    reporter_.note_evaluation(evaluation, cause, account_.spent());
    return {};
  }
  const run::Bindings bindings = bind(evaluation.step);
  if (evaluation.limits.sharing != nullptr) {
    peers_->compare(evaluation.step, *evaluation.plan, bindings);
  }
  const int64_t spent = account_.spent();
  const int64_t room = account_.budget() - spent;
  while (true) {
    const auto failure = Overruns::get().find(evaluation.plan, room);
    if (failure && shrink(evaluation)) {
      continue;
    }
    // The smallest plan is tried again on a device that ran out, which may have room by now.
    std::optional<int64_t> needed = failure.value_or(std::nullopt);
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
      Overruns::get().add(evaluation.plan, room, needed);
    } catch (const c10::OutOfMemoryError&) {
      out_of_memory = std::current_exception();
      Overruns::get().add(evaluation.plan, room, std::nullopt);
    } catch (const std::exception&) {
      if (!watch.needed()) {
        throw;
      }
      needed = room;
      Overruns::get().add(evaluation.plan, room, room);
    }
    if (!failure && !has_delivered_ && shrink(evaluation)) {
      continue;
    }
    if (!needed) {
      std::rethrow_exception(out_of_memory);
    }
    // The run ended at the first allocation that was refused, and more were to come.
    throw account_.error(spent + *needed + *needed / 4, "the kernels' workspace on a single row",
                         "Raise the budget.");
  }
}

}  // namespace wholebatch
