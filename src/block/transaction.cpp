#include "block/transaction.h"

#include "aten/internals.h"
#include "block/deliveries.h"

namespace wholebatch::transaction {
namespace {

using record::Tracked;
using Action = c10::function_ref<void()>;

constexpr const char* kDroppedMessage =
    "wholebatch: this tensor was dropped when its budget block ended, because it was too large to "
    "keep unasked. Name it inside the block, as in wholebatch.keep(logits), or reduce it there.";
constexpr const char* kSpreadMessage =
    "wholebatch: this tensor was dropped when its budget block ended. With batch_across, the rows "
    "of all processes are gathered only if asked: name it inside the block, as in "
    "wholebatch.keep(logits), or reduce it there.";
constexpr const char* kFailedMessage =
    "wholebatch: this tensor has no data, because the budget block that made it raised or was only "
    "planned. Run the step again; wholebatch.keep holds a value of a block that ends well.";
constexpr const char* kBackwardMessage =
    "wholebatch: backward() was called after the budget block had ended, and the batch's "
    "activations do not outlive it. Call backward() inside the block, or detach() this tensor.";

Evaluator::Outcome evaluate(BlockParts& parts, const std::vector<Survivors::Group>& choices,
                            bool rehearse) {
  std::vector<Evaluator::Values> values;
  std::ranges::transform(choices, std::back_inserter(values), values_of);
  // Processes vote before anything is changed, so with peers a step is all or nothing in any case.
  // And others may ask for a shard until then.
  const bool delivers =
      !parts.options.atomic && !parts.peers && !(parts.team && parts.team->has_shards);
  return parts.evaluator.finish(std::move(values), rehearse,
                                delivers ? targets_of(choices.back(), parts.trace) : Targets());
}

/// Computes the first group that fits, and gives its storages their data.
void realise(BlockParts& parts, const std::vector<Survivors::Group>& choices, Action last_check) {
  // Nothing may free a storage between here and its data.
  std::vector<c10::Storage> alive;
  std::ranges::transform(choices[0], std::back_inserter(alive), &Tracked::live_storage);
  Evaluator::Outcome outcome = evaluate(parts, choices, /*rehearse=*/false);

  std::vector<std::pair<Tracked*, std::vector<at::Tensor>>> writes;
  auto next = std::make_move_iterator(outcome.data.begin());
  for (Tracked* tracked : choices[outcome.choice]) {
    const auto count = std::ssize(tracked->segments);
    std::vector<at::Tensor> data(next, next + count);
    next += count;
    if (tracked->birth == Tracked::Birth::Before) {
      writes.emplace_back(tracked, std::move(data));
    } else {
      parts.storages.install(*tracked, std::move(data));
    }
  }
  last_check();
  // The point of no return: what follows only copies, and cannot fail.
  for (auto& [tracked, data] : writes) {
    parts.storages.install(*tracked, std::move(data));
  }
}

Report report_of(BlockParts& parts) {
  Report report = parts.reporter.finish(parts.enforcer.graph_bytes());
  if (parts.team) {
    const dist::Traffic traffic = parts.team->meetings.channel().traffic();
    report.collectives = traffic.collectives;
    report.collective_bytes = traffic.bytes;
  }
  return report;
}

/// The last moment at which the block can fail, on all processes or on none.
void last_check(BlockParts& parts) {
  parts.reporter.warn_if_idle();
  parts.frontend.poll_now();
  if (!parts.peers) {
    if (parts.team && parts.team->has_met) {
      parts.team->meetings.meet(dist::Topic::Exit);
      parts.team->meetings.close();
    }
    return;
  }
  // In one process the result of `split` may be ignored, so this is an easy mistake.
  if (!parts.peers->own_rows().empty() &&
      std::ranges::none_of(report_of(parts).phases, &Phase::is_sweep)) {
    parts.frontend.warn(
        "wholebatch: nothing was computed from the global batch. With batch_across, use what "
        "split returns, as in x = wholebatch.split(x).");
  }
  parts.peers->conclude();
}

/// See Note [Overdraft]. It is usually the plan that does not fit, and that says the most.
[[noreturn]] void refuse_overdrawn(BlockParts& parts) {
  evaluate(parts, {parts.keeper.choices().back()}, /*rehearse=*/true);
  throw parts.account.error(parts.account.spent(), "what is made while the step is recorded",
                            "Raise the budget.");
}

/// Runs the block's last work under its budget, unless some earlier work was refused.
void finish(BlockParts& parts, Action work) {
  const auto checked_work = [&] {
    if (const std::optional<BudgetError>& refusal = parts.enforcer.refusal()) {
      throw BudgetError(*refusal);
    }
    parts.reporter.warn();
    parts.enforcer.run("the block's results", [&] {
      parts.account.close_step();
      if (parts.account.is_overdrawn()) {
        refuse_overdrawn(parts);
      }
      work();
    });
  };
  try {
    parts.team ? parts.team->meetings.announcing(checked_work) : checked_work();
  } catch (...) {
    if (parts.evaluator.has_delivered()) {
      rethrow_as_partly_applied();
    }
    throw;
  }
}

/// A model may have cached these, and must work in the next block.
void rescue_constants(BlockParts& parts) noexcept {
  parts.keeper.release_kept();
  parts.evaluator.set_peers(nullptr);
  parts.trace.effects().clear();
  parts.options.strict = false;
  parts.options.atomic = true;
  try {
    Account& account = parts.account;
    account.set_budget(account.spent() +
                       std::max(account.budget(), account.memory().free_bytes() / 2));
    realise(parts, {find_constants(parts.storages, parts.trace)}, [] {});
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The error that ended the block is the one to report.
  }
}

void forbid_late_backward(record::Storages& storages) {
  for (const Tracked* tracked : storages.all()) {
    if (const at::Tensor tensor = tracked->tensor.lock();
        tensor.defined() && (tracked->differentiates_batch || !tracked->segments.empty())) {
      forbid_backward(tensor, kBackwardMessage);
    }
  }
}

}  // namespace

Report commit(BlockParts& parts) {
  finish(parts, [&] {
    if (parts.peers) {
      parts.peers->note_private_gradients(
          parts.batches->private_gradients(parts.journal, parts.reads));
    }
    realise(parts, parts.keeper.choices(), [&] { last_check(parts); });
  });
  if (parts.batches) {
    parts.batches->return_gradients();
  }
  Report report = report_of(parts);
  forbid_late_backward(parts.storages);
  for (Tracked* tracked : parts.storages.all()) {
    record::Storages::drop(*tracked, parts.peers ? kSpreadMessage : kDroppedMessage);
  }
  return report;
}

Report rehearse(BlockParts& parts) {
  finish(parts, [&] {
    evaluate(parts, parts.keeper.choices(), /*rehearse=*/true);
    last_check(parts);
  });
  if (parts.team) {
    parts.team->meetings.close();  // The abort that follows is no failure.
  }
  return report_of(parts);
}

void roll_back(BlockParts& parts, const std::exception_ptr& cause) noexcept {
  if (parts.team) {
    const std::optional<BudgetError>& refusal = parts.enforcer.refusal();
    parts.team->meetings.announce(refusal ? std::make_exception_ptr(*refusal) : cause);
  }
  parts.journal.undo();
  rescue_constants(parts);
  forbid_late_backward(parts.storages);
  for (Tracked* tracked : parts.storages.all()) {
    record::Storages::roll_back(*tracked, kFailedMessage);
  }
}

}  // namespace wholebatch::transaction
