#pragma once

// Holds the calls of a block to its budget.

#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>

#include "block/account.h"
#include "record/storages.h"

namespace wholebatch {

class Enforcer {
 public:
  /// See Note [Overdraft]. Other processes would wait for one that is overdrawn, so with peers
  /// `may_overdraw` is false. `give_back` frees what can be done without, and says if there was
  /// any.
  Enforcer(Account& account, const record::Trace& trace, const record::Storages& storages,
           Frontend& frontend, bool may_overdraw, std::function<bool()> give_back)
      : account_(account),
        trace_(trace),
        storages_(storages),
        frontend_(frontend),
        may_overdraw_(may_overdraw),
        give_back_(std::move(give_back)) {}

  /// Runs `body` under the budget. If that is not enough, throws a BudgetError that blames `what`.
  void run(const std::string& what, c10::function_ref<void()> body);

  /// Inside `run`, for an operator that could wait. False if it has overdrawn the block.
  bool try_at_once(const std::string& what, c10::function_ref<void()> body);

  /// The first BudgetError that `run` threw. The user's code may have caught it.
  const std::optional<BudgetError>& refusal() const { return refusal_; }
  /// For a refusal of work that the step did not ask for.
  void forget_refusal() { refusal_.reset(); }

  /// The most host memory that the recorded step has taken.
  int64_t graph_bytes() const { return most_graph_bytes_; }

 private:
  void charge_graph();
  /// An accelerator's allocator refuses nothing, so what ran at once is checked afterwards.
  void check_accelerator(const std::string& what);
  std::string describe_at_once(const std::string& what) const;
  [[noreturn]] void refuse(const BudgetError& error);

  Account& account_;
  const record::Trace& trace_;
  const record::Storages& storages_;
  Frontend& frontend_;
  bool may_overdraw_;
  std::function<bool()> give_back_;
  std::optional<BudgetError> refusal_;
  /// What is charged. It falls only when the graph is compacted, as `node_count_` then shows.
  int64_t graph_bytes_ = 0;
  int32_t node_count_ = 0;
  int64_t most_graph_bytes_ = 0;
};

}  // namespace wholebatch
