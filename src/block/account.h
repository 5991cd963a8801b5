#pragma once

#include <memory>
#include <optional>
#include <string>

#include "run/memory.h"
#include "wholebatch/errors.h"
#include "wholebatch/options.h"

namespace wholebatch {

// Note [Overdraft]
// When the graph, or an operator that runs at once, goes over the budget, the rest of the step is
// not known yet. So the block is overdrawn: it is sure to be refused, but goes on recording to
// learn what the whole step needs. What would run at once becomes a node, whose bytes are only
// counted. The graph and the small tensors may pass the budget by a fixed amount. Beyond that, and
// wherever else a block is refused before its end, the figure is a multiple of the budget, so that
// retries are few.

/// A block's budget, and what has been spent of it. The computing device is the CPU until a tensor
/// on an accelerator turns up.
class Account {
 public:
  explicit Account(Amount amount);

  /// Throws for a device that is not supported, and for a second accelerator.
  void use_device(at::Device device);
  /// Makes the meta device the computing one. It has no memory, so a step on it can only be
  /// planned.
  void imagine_device();
  at::Device device() const { return memory_->device(); }
  run::Memory& memory() const { return *memory_; }
  run::Memory& host_memory() const { return *host_; }

  /// Whose budget it is, such as "rank 2", for errors to say.
  void set_owner(std::string owner) { owner_ = std::move(owner); }

  int64_t budget() const { return budget_; }
  /// Sets another budget, as a failed block needs to put things right.
  void set_budget(int64_t bytes);
  /// The graph lives in host memory, so on a CPU it counts.
  void set_graph_bytes(int64_t bytes);

  /// See Note [Overdraft]. `what` needed `bytes`, with all that is spent.
  void overdraw(int64_t bytes, const std::string& what);
  bool is_overdrawn() const { return !overdrawn_by_.empty(); }
  /// Whether more is really in use than even an overdrawn block may have.
  bool is_exhausted() const;
  /// What operators would hold, had they run at once.
  void set_deferred_bytes(int64_t bytes) { deferred_bytes_ = bytes; }
  /// Nothing more will be recorded, so errors can speak for the whole step.
  void close_step() { is_step_closed_ = true; }

  /// The part of `spent` that is the graph.
  int64_t overhead() const { return device().is_cpu() ? graph_bytes_ : 0; }
  int64_t spent() const { return memory_->used() + deferred_bytes_ + overhead(); }
  /// What a plan may take. It is rounded down, so that near-equal steps share a cached plan.
  int64_t room(int64_t if_freed = 0) const;
  int64_t peak();

  /// `needed` includes what is spent already. `what` needs it.
  BudgetError error(int64_t needed, const std::string& what, const std::string& advice) const;
  BudgetError error(const run::Overrun& overrun, const std::string& what) const;
  /// All that would have been spent.
  int64_t needed_by(const run::Overrun& overrun) const {
    return overrun.needed() + deferred_bytes_ + overhead();
  }
  /// A warning, if the budget is more than the device had free.
  std::optional<std::string> doubt() const;

 private:
  void open(std::shared_ptr<run::Memory> memory);

  Amount amount_;
  std::string owner_;
  /// Kept when an accelerator takes over, since a caller may be inside its Enforcement.
  std::shared_ptr<run::Memory> host_;
  std::shared_ptr<run::Memory> memory_;
  int64_t free_at_entry_ = 0;
  int64_t budget_ = 0;
  int64_t graph_bytes_ = 0;
  int64_t deferred_bytes_ = 0;
  int64_t peak_ = 0;
  /// What first went over the budget, and the most that was needed since.
  std::string overdrawn_by_;
  int64_t most_needed_ = 0;
  bool is_step_closed_ = false;
};

}  // namespace wholebatch
