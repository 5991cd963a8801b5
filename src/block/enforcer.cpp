#include "block/enforcer.h"

#include <ATen/Context.h>

namespace wholebatch {
namespace {

/// What a placeholder takes of host memory: its tensor, storage, message and record.
constexpr int64_t kBytesPerStorage = 640;

}  // namespace

void Enforcer::run(const std::string& what, c10::function_ref<void()> body) {
  const run::OverrunWatch watch;
  const run::Relief relief(give_back_);
  try {
    charge_graph();
    const run::Enforcement enforcement(account_.memory());
    body();
    check_accelerator(what);
  } catch (const BudgetError& error) {
    refuse(error);
  } catch (const std::exception&) {
    if (const std::optional<int64_t> needed = watch.needed()) {
      frontend_.rethrow_interrupt();
      refuse(account_.error(run::Overrun(*needed), describe_at_once(what)));
    }
    throw;
  }
}

bool Enforcer::try_at_once(const std::string& what, c10::function_ref<void()> body) {
  try {
    body();
    return true;
  } catch (const run::Overrun& overrun) {
    if (!may_overdraw_) {
      throw;
    }
    account_.overdraw(account_.needed_by(overrun), describe_at_once(what));
    return false;
  }
}

void Enforcer::check_accelerator(const std::string& what) {
  if (account_.device().is_cpu()) {
    return;
  }
  if (at::globalContext().benchmarkCuDNN()) {
    account_.memory().excuse_workspace();  // It may have tried algorithms.
  }
  try_at_once(what, [&] { account_.memory().check(); });
}

std::string Enforcer::describe_at_once(const std::string& what) const {
  return what + " at " + frontend_.where() + ", which has to run at once";
}

void Enforcer::charge_graph() {
  const int64_t bytes = trace_.bytes() + kBytesPerStorage * static_cast<int64_t>(storages_.size());
  const int32_t node_count = trace_.graph().node_count();
  if (node_count < std::exchange(node_count_, node_count)) {
    run::return_freed_heap(std::exchange(graph_bytes_, bytes) - bytes);
  }
  graph_bytes_ = std::max(graph_bytes_, bytes);
  most_graph_bytes_ = std::max(most_graph_bytes_, bytes);
  if (account_.device().is_cpu() &&
      account_.spent() - account_.overhead() + graph_bytes_ > account_.budget()) {
    give_back_();
  }
  account_.set_graph_bytes(graph_bytes_);
  if (!account_.device().is_cpu() || account_.spent() <= account_.budget()) {
    return;
  }
  const std::string what = "the recorded step and the tensors made in the block so far";
  if (!may_overdraw_ || account_.is_exhausted()) {
    throw account_.error(account_.spent(), what, "Raise the budget.");
  }
  account_.overdraw(account_.spent(), what);
}

void Enforcer::refuse(const BudgetError& error) {
  if (!refusal_) {
    refusal_ = error;
  }
  throw error;
}

}  // namespace wholebatch
