#include "plan/ladder.h"

#include <cmath>

namespace wholebatch::plan {
namespace {

constexpr double kRung = 0.87;
constexpr int kRungs = 50;
constexpr int kCoarse = 4;
/// Below a rung that costs this many times the least, choices take long and matter little.
constexpr double kCheap = 4;

}  // namespace

Ladder::Ladder(const Problem& problem, Moves moves, int64_t micro_batch, bool is_fine)
    : problem_(problem), retainer_(problem, moves, micro_batch) {
  const int64_t least = retainer_.least_capacity();
  const auto span = static_cast<double>(retainer_.most_capacity() - least);
  if (retainer_.smallest_bytes() > 0) {
    int32_t coarse = kNone;
    for (int rung = 0; rung < kRungs; rung += is_fine ? 1 : kCoarse) {
      const double room = std::pow(kRung, rung) * span;
      if (rung > 0 && room < static_cast<double>(retainer_.smallest_bytes())) {
        break;
      }
      coarse = rung % kCoarse == 0 ? static_cast<int32_t>(rungs_.size()) : coarse;
      // A rung just above the budget can still give a retention that stays below it.
      rungs_.push_back({least + std::llround(room), least + std::llround(kRung * room),
                        rung % kCoarse == 0 ? kNone : coarse});
    }
    rungs_.push_back({least});
    if (moves.spills && least > 0) {
      rungs_.push_back({0});
    }
  }
  rungs_.emplace_back();
  is_cheap_.resize(rungs_.size());
}

std::optional<Retainer::Choice> Ladder::choose(size_t rung, double cost_limit) {
  const auto [capacity, from_bytes, coarse] = rungs_[rung];
  if (!capacity) {
    // Each sweep may run nearly all of the program.
    const auto length =
        std::ssize(problem_.schedule->sweeps) * std::ssize(problem_.program->ops) / 2;
    return Retainer::Choice{.retention = {.stages = problem_.schedule->stages}, .length = length};
  }
  if (coarse != kNone) {
    std::optional<bool>& is_cheap = is_cheap_[coarse];
    if (!is_cheap) {
      is_cheap =
          retainer_.choose(rungs_[coarse].capacity.value(), kCheap * least_cost()).has_value();
    }
    if (!*is_cheap) {
      return std::nullopt;
    }
  }
  auto choice = retainer_.choose(*capacity, cost_limit);
  if (choice) {
    is_cheap_[rung] = choice->cost <= kCheap * least_cost();
  }
  return choice;
}

}  // namespace wholebatch::plan
