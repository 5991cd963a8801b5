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

Ladder::Ladder(const Problem& problem, Moves moves, const Limits& limits, bool is_fine)
    : problem_(problem), retainer_(problem, moves, limits) {
  const int64_t least = retainer_.least_capacity();
  const auto span = static_cast<double>(retainer_.most_capacity() - least);
  if (retainer_.smallest_bytes() > 0) {
    for (int rung = 0; rung < kRungs; rung += is_fine ? 1 : kCoarse) {
      const double room = std::pow(kRung, rung) * span;
      if (rung > 0 && room < static_cast<double>(retainer_.smallest_bytes())) {
        break;
      }
      // A rung just above the budget can still give a retention that stays below it.
      rungs_.push_back(
          {least + std::llround(room), least + std::llround(kRung * room), rung % kCoarse == 0});
    }
    rungs_.push_back({least});
    if (moves.spills && least > 0) {
      rungs_.push_back({0});
    }
  }
  rungs_.emplace_back();
  bounds_.resize(rungs_.size());
}

std::optional<Retainer::Choice> Ladder::choose(size_t rung, double cost_limit) {
  const auto [capacity, from_bytes, is_coarse] = rungs_[rung];
  if (!capacity) {
    // Each sweep may run nearly all of the program.
    const auto length =
        std::ssize(problem_.schedule->sweeps) * std::ssize(problem_.program->ops) / 2;
    return Retainer::Choice{.retention = {.stages = problem_.schedule->stages}, .length = length};
  }
  const double dear = kCheap * least_cost();
  return is_coarse || least_cost_at(rung, dear) < dear ? retain(rung, cost_limit) : std::nullopt;
}

double Ladder::least_cost_at(size_t rung, double cost_limit) {
  const double limit = std::min(cost_limit, kCheap * least_cost());
  double cost = least_cost();
  // The first rung keeps all that is of use, and so says nothing.
  for (size_t above = 1; above < rung && rungs_[rung].capacity && cost < limit; ++above) {
    if (rungs_[above].is_coarse) {
      if (!bounds_[above].is_exact && bounds_[above].cost < limit) {
        retain(above, limit);
      }
      cost = std::max(cost, bounds_[above].cost);
    }
  }
  return std::min(cost, kCheap * least_cost());
}

std::optional<Retainer::Choice> Ladder::retain(size_t rung, double cost_limit) {
  auto choice = retainer_.choose(rungs_[rung].capacity.value(), cost_limit);
  if (Bound& bound = bounds_[rung]; !bound.is_exact) {
    bound = {choice ? choice->cost : std::max(bound.cost, cost_limit), choice.has_value()};
  }
  return choice;
}

}  // namespace wholebatch::plan
