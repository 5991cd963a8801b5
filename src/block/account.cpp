#include "block/account.h"

#include <algorithm>
#include <chrono>

#include "common/limits.h"

namespace wholebatch {
namespace {

/// Spending is rounded up to this share of the budget.
constexpr int64_t kGranules = 256;
/// See Note [Overdraft].
constexpr int64_t kOverdraft = int64_t{32} << 20;

/// A budget to try, for a step of which only a part is known.
int64_t grown(int64_t needed, int64_t budget) {
  constexpr int64_t kSmallBudget = int64_t{256} << 20;
  const double bytes = std::max(1.5 * static_cast<double>(needed),
                                (budget < kSmallBudget ? 4 : 2) * static_cast<double>(budget));
  return bytes < 0x1p62 ? static_cast<int64_t>(bytes) : needed;
}

class ImaginaryMemory final : public run::Memory {
 public:
  at::Device device() const override { return at::kMeta; }
  int64_t free_bytes() const override { return int64_t{1} << 50; }
  int64_t used() const override { return 0; }
  int64_t take_peak() override { return 0; }
  void set_limit(int64_t /*bytes*/) override {}
  void enter() override {}
  void leave() override {}
  void check() override {}
};

/// Asking the system can take a tenth of a small step. For a budget in bytes only a warning depends
/// on the answer, so a recent one serves as long as it gives no cause for that.
int64_t free_bytes_for(Amount amount, const run::Memory& memory) {
  using Clock = std::chrono::steady_clock;
  thread_local struct {
    at::Device device = at::kMeta;
    Clock::time_point expiry;
    int64_t bytes = 0;
  } recent;
  const Clock::time_point now = Clock::now();
  if (amount.bytes == 0 || amount.bytes > recent.bytes || memory.device() != recent.device ||
      now >= recent.expiry) {
    recent = {memory.device(), now + std::chrono::seconds(1), memory.free_bytes()};
  }
  return recent.bytes;
}

}  // namespace

Account::Account(Amount amount) : amount_(amount), host_(run::host_memory()) { open(host_); }

void Account::open(std::shared_ptr<run::Memory> memory) {
  memory_ = std::move(memory);
  peak_ = 0;
  free_at_entry_ = free_bytes_for(amount_, *memory_);
  set_budget(budget_of(amount_, free_at_entry_));
}

void Account::use_device(at::Device device) {
  if (device.is_cpu() || device.is_meta() || device == this->device()) {
    return;
  }
  if (!run::is_supported(device)) {
    throw std::invalid_argument("wholebatch: the device " + device.str() +
                                " is not supported. Use the CPU or CUDA, or pass enabled=False.");
  }
  if (!this->device().is_cpu()) {
    throw std::invalid_argument("wholebatch: a block budgets one device, but this one uses " +
                                this->device().str() + " and " + device.str() +
                                ". Put the model on one device.");
  }
  host_->set_limit(INT64_MAX);
  open(run::accelerator_memory(device));
}

void Account::imagine_device() {
  host_->set_limit(INT64_MAX);
  open(std::make_shared<ImaginaryMemory>());
}

void Account::set_budget(int64_t bytes) {
  budget_ = bytes;
  memory_->set_limit(budget_ - overhead() + (is_overdrawn() ? kOverdraft : 0));
}

void Account::overdraw(int64_t bytes, const std::string& what) {
  most_needed_ = std::max(most_needed_, bytes);
  if (!is_overdrawn()) {
    overdrawn_by_ = what;
    set_budget(budget_);
  }
}

bool Account::is_exhausted() const { return spent() - deferred_bytes_ - kOverdraft > budget_; }

void Account::set_graph_bytes(int64_t bytes) {
  if (device().is_cpu()) {
    peak();
  }
  graph_bytes_ = bytes;
  set_budget(budget_);
}

int64_t Account::room(int64_t if_freed) const {
  const int64_t granule = std::max<int64_t>(1, budget_ / kGranules);
  return budget_ - (std::max<int64_t>(spent() - if_freed, 0) + granule - 1) / granule * granule;
}

int64_t Account::peak() { return peak_ = std::max(peak_, memory_->take_peak() + overhead()); }

BudgetError Account::error(int64_t needed, const std::string& what,
                           const std::string& advice) const {
  needed = std::max({needed, most_needed_, budget_}) + 1;
  needed += needed / (kGranules / 2);  // So that it still fits after the rounding in `room`.
  std::string notes;
  if (is_overdrawn()) {
    needed += needed / 16;  // The step that was recorded differs a little from the real one.
    notes += "\n  The budget first ran out for " + overdrawn_by_ + ".";
  }
  const int64_t to_try = is_step_closed_ ? needed : grown(needed, budget_);
  if (to_try > needed) {
    notes += "\n  The rest of the step is not known yet, so try " + format_bytes(to_try) + " (" +
             std::to_string(to_try) + " bytes).";
  }
  const std::string whose = owner_.empty() ? what : what + ", on " + owner_;
  return {budget_error(needed, budget_, whose, advice + notes).what(), to_try, budget_};
}

BudgetError Account::error(const run::Overrun& overrun, const std::string& what) const {
  return error(needed_by(overrun), what,
               "Raise the budget, or make large tensors before the block and pass them to "
               "wholebatch.split.");
}

std::optional<std::string> Account::doubt() const {
  return doubt_about(budget_, free_at_entry_, device().str());
}

}  // namespace wholebatch
