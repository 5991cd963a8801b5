#include "plan/trial.h"

#include <atomic>

namespace wholebatch::plan {
namespace {

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::atomic<uint64_t> seed{0};
std::atomic<bool> batch_slides{false};
std::atomic<bool> compiles_all{false};
std::atomic<double> seconds_of_planning{0};
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace

void set_trial(Trial trial) {
  seed = trial.seed;
  batch_slides = trial.batch_slides;
  compiles_all = trial.compiles_all;
}

Trial trial() { return {seed, batch_slides, compiles_all}; }

double planning_seconds() { return seconds_of_planning; }

void add_planning_seconds(double seconds) { seconds_of_planning += seconds; }

}  // namespace wholebatch::plan
