#include <cmath>
#include <iostream>
#include <limits>
#include <random>

#include "network.h"
#include "plan/assemble.h"
#include "testing.h"

namespace wholebatch::testing {
namespace {

using plan::Limits;
using plan::Plan;

constexpr int64_t kPlenty = int64_t{1} << 40;

std::vector<Network::Layer> random_layers(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Network::Layer> layers(count);
  for (Network::Layer& layer : layers) {
    layer = {int64_t{256} << random() % 3, static_cast<double>(100 << random() % 4)};
  }
  return layers;
}

TEST(a_mean_loss_is_a_count_and_then_one_sweep_for_both_directions) {
  Network net(10);
  const ValueId x = net.batch(8);
  const ValueId labels = net.batch(1);
  const ValueId logits = net.map("forward", {x, net.weight(8)}, 8);
  const ValueId count = net.sum("count", {labels}, 1);
  const ValueId loss = net.sum("divide", {net.sum("loss", {logits, labels}, 1), count}, 1);
  const ValueId grad =
      net.sum("weight_grad", {net.map("backward", {logits, labels, count}, 8), x}, 8);
  expect_text(to_string(net.plan({loss, grad}, {.bytes = kPlenty, .micro_batch = 4})),
              "sweep 10 by 4\n  reduce count\nrun total\n"
              "sweep 10 by 4\n  run forward\n  reduce loss\n  run backward\n  reduce weight_grad\n"
              "run total\nrun total\nrun divide\n");
}

TEST(a_batch_that_fits_is_not_split) {
  Network net(10);
  const Plan plan =
      net.plan({net.sum("loss", {net.map("forward", {net.batch(8)}, 8)}, 1)}, {.bytes = kPlenty});
  expect_text(to_string(plan), "run forward\nrun loss\n");
}

TEST(added_gradients_of_many_batches_share_one_accumulator) {
  constexpr int64_t kWidth = 1 << 16;
  Network net(10);
  ValueId total = net.sum("weight_grad", {net.batch(4)}, kWidth);
  for (int i = 0; i < 50; ++i) {
    total = net.plus(total, net.sum("weight_grad", {net.batch(4)}, kWidth));
  }
  const Plan plan = net.plan({total}, {.bytes = kPlenty, .micro_batch = 5});
  expect(plan.sweeps.size() == 51 && plan.peak_bytes < 3 * kWidth * 4,
         std::to_string(plan.peak_bytes));
}

TEST(the_least_budget_fits_and_one_byte_less_does_not) {
  Network net(512);
  const auto roots = net.normalised_chain(random_layers(6, 1));
  const Plan refused = net.plan(roots, {.bytes = 1});
  expect(!refused.fits && net.plan(roots, {.bytes = refused.least_bytes}).fits);
  expect(!net.plan(roots, {.bytes = refused.least_bytes - 1}).fits);
}

TEST(more_budget_never_makes_a_plan_costlier) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    Network net(512);
    const auto roots = net.normalised_chain(random_layers(10, seed));
    double previous = std::numeric_limits<double>::infinity();
    for (int64_t bytes = 200'000; bytes < 60'000'000; bytes += bytes / 12) {
      const Plan plan = net.plan(roots, {.bytes = bytes, .may_spill = seed % 2 == 1});
      expect(plan.fits && plan.peak_bytes <= bytes && plan.cost <= previous,
             "seed " + std::to_string(seed) + " at " + std::to_string(bytes));
      previous = plan.cost;
    }
  }
}

TEST(a_few_checkpoints_make_a_deep_chain_far_cheaper_than_quadratic) {
  Network net(1024);
  const auto roots = net.normalised_chain(std::vector<Network::Layer>(64, {256, 1000}));
  constexpr int64_t kActivation = int64_t{1024} * 256 * 4;
  const auto ratio = [&](const Limits& limits) {
    const Plan plan = net.plan(roots, limits);
    return plan.work / plan.plain_work;
  };
  expect(ratio({.bytes = kActivation / 2}) > 20);
  expect(ratio({.bytes = 16 * kActivation}) < 2,
         std::to_string(ratio({.bytes = 16 * kActivation})));
  expect(ratio({.bytes = kActivation / 2, .may_spill = true}) < 1.1);
}

plan::Program program_of(const ir::Graph& step) {
  return plan::make_program(passes::run_passes(step, {.marks = step.marks(), .is_batch = true}, {}),
                            {});
}

/// The cheapest plan among all that store each value once, for any one run of sweeps, or not at
/// all.
class Exhaustive {
 public:
  Exhaustive(const Network& net, const std::vector<ValueId>& roots)
      : problem_(program_of(net.step(roots)), nullptr), first_sweep_(program_->ops.size()) {
    plan::ConeFinder cones(*program_);
    for (auto sweep = static_cast<int32_t>(schedule_.sweeps.size()); sweep-- > 0;) {
      for (const plan::OpId id :
           cones.find(schedule_.sweeps[sweep], [](plan::SlotId) { return false; })) {
        first_sweep_[id] = sweep;
      }
    }
  }

  /// Only plans that are cheaper than `known` are looked for.
  double least_cost(const Limits& limits, double known) {
    limits_ = limits;
    best_ = known;
    search(0, problem_.plain_work);
    return best_;
  }

 private:
  // NOLINTBEGIN(misc-no-recursion): the graphs are tiny
  /// `bound` is what the choices so far cost at the least.
  void search(int32_t sweep, double bound) {
    if (sweep == std::ssize(schedule_.sweeps)) {
      plan::Retention retention{schedule_.stages, retention_};
      std::ranges::sort(retention.stored);
      const auto plan = assemble(problem_, retention, limits_, {.cost = best_});
      best_ = plan ? plan->cost : best_;
      return;
    }
    const auto stored = [&](plan::SlotId id, int32_t until) {
      return std::ranges::any_of(retention_,
                                 [&](const auto& s) { return s.slot == id && s.last >= until; });
    };
    plan::ConeFinder cones(*program_);
    const auto cone =
        cones.find(schedule_.sweeps[sweep], [&](plan::SlotId id) { return stored(id, sweep); });
    // Storing a value up to a sweep that does not read it is never best.
    for (const plan::Stored& entry : retention_) {
      const auto readers = program_->readers[entry.slot];
      if (entry.last == sweep &&
          std::ranges::none_of(readers, [&](auto id) { return cones.contains(id); })) {
        return;
      }
    }
    std::vector<plan::SlotId> offered;
    for (const plan::OpId id : cone) {
      const plan::SlotId slot = program_->ops[id].first_result;
      bound += first_sweep_[id] < sweep ? costs_[id].work : 0;
      if (program_->slots[slot].split && !stored(slot, 0)) {
        offered.push_back(slot);
      }
    }
    choose(sweep, offered, bound);
  }

  void choose(int32_t sweep, std::span<const plan::SlotId> offered, double bound) {
    int64_t bytes = 0;
    for (const plan::Stored& entry : retention_) {
      bytes += entry.last >= sweep ? program_->slots[entry.slot].bytes : 0;
    }
    if (bytes > limits_.bytes || bound >= best_) {
      return;
    }
    if (offered.empty()) {
      search(sweep + 1, bound);
      return;
    }
    choose(sweep, offered.subspan(1), bound);
    bound += store_cost(program_->slots[offered[0]], false);
    for (int32_t last = sweep + 1; last < std::ssize(schedule_.sweeps); ++last) {
      retention_.push_back({offered[0], sweep, last, false});
      choose(sweep, offered.subspan(1), bound);
      retention_.pop_back();
    }
  }
  // NOLINTEND(misc-no-recursion)

  plan::Problem problem_;
  const plan::Program* program_ = problem_.program.get();
  const std::vector<plan::OpCost>& costs_ = problem_.costs;
  const plan::Schedule& schedule_ = *problem_.schedule;
  std::vector<int32_t> first_sweep_;
  Limits limits_;
  std::vector<plan::Stored> retention_;
  double best_ = 0;
};

TEST(the_heuristic_is_close_to_exhaustive_search) {
  double worst = 1;
  double sum = 0;
  int count = 0;
  for (unsigned seed = 0; seed < 20; ++seed) {
    Network net(1024);
    const auto roots = net.normalised_chain(random_layers(2, seed));
    Exhaustive exhaustive(net, roots);
    for (const int64_t megabytes : {1, 2, 3, 5, 7, 10}) {
      const Limits limits{.bytes = megabytes * 1'200'000, .micro_batch = 512};
      const double cost = net.plan(roots, limits).cost;
      const double ratio = cost / exhaustive.least_cost(limits, cost);
      worst = std::max(worst, ratio);
      sum += ratio;
      ++count;
    }
  }
  std::cout << "heuristic over exhaustive cost: mean " << sum / count << ", worst " << worst
            << "\n";
  expect(sum / count < 1.05 && worst < 1.25);
}

TEST(a_graph_of_a_hundred_thousand_nodes_does_not_overflow_the_stack) {
  Network net(16);
  ValueId x = net.batch(4);
  for (int i = 0; i < 100'000; ++i) {
    x = net.map("step", {x}, 4);
  }
  const Plan plan = net.plan({net.sum("loss", {x}, 1)}, {.bytes = kPlenty, .micro_batch = 4});
  expect(plan.sweeps.size() == 1 && plan.peak_bytes < 1000);
}

}  // namespace
}  // namespace wholebatch::testing
