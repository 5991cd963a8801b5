#include "block/enforcer.h"

namespace wholebatch {
namespace {

/// What a placeholder takes of host memory: its tensor, storage, message and record.
constexpr int64_t kBytesPerStorage = 640;

}  // namespace

void Enforcer::run(const std::string& what, c10::function_ref<void()> body) {
  const run::OverrunWatch watch;
  try {
    charge_graph();
    const run::Enforcement enforcement(account_.memory());
    body();
  } catch (const BudgetError& error) {
    refuse(error);
  } catch (const std::exception&) {
    if (const std::optional<int64_t> needed = watch.needed()) {
      frontend_.rethrow_interrupt();
      refuse(account_.error(run::Overrun(*needed),
                            what + " at " + frontend_.where() + ", which has to run at once"));
    }
    throw;
  }
}

void Enforcer::charge_graph() {
  graph_bytes_ = std::max(
      graph_bytes_, trace_.bytes() + kBytesPerStorage * static_cast<int64_t>(storages_.size()));
  account_.set_graph_bytes(graph_bytes_);
  if (account_.device().is_cpu() && account_.spent() > account_.budget()) {
    throw account_.error(account_.spent(),
                         "the recorded step and the tensors made in the block so far",
                         "Raise the budget.");
  }
}

void Enforcer::refuse(const BudgetError& error) {
  if (!refusal_) {
    refusal_ = error;
  }
  throw error;
}

}  // namespace wholebatch
