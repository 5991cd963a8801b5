#include "plan/planner.h"

#include <cmath>
#include <limits>
#include <list>
#include <mutex>

#include "plan/assemble.h"
#include "plan/rounds.h"

namespace wholebatch::plan {
namespace {

// Note [Ladder of capacities]
// Retention is tried at a ladder of capacities that depends on the program alone. A larger budget
// sees the same rungs and more, and can only give each larger micro-batches. So its best plan is
// never costlier, whatever the heuristic does at any one rung.
constexpr double kRung = 0.87;
constexpr int kRungs = 50;

constexpr size_t kCachedPlans = 64;
constexpr size_t kCachedWords = size_t{1} << 20;

class Search {
 public:
  Search(const Subgraph& subgraph, std::span<const ValueId> roots, const Limits& limits, bool split)
      : limits_(limits),
        program_(std::make_shared<Program>(make_program(subgraph, roots, limits.device, split))),
        costs_(op_costs(*program_)),
        schedule_(limits.spread ? make_spread_schedule(*program_, costs_, limits.spread)
                                : make_schedule(*program_, costs_)) {}

  Plan run() && {
    const Retainer retainer(*program_, schedule_, costs_);
    if (retainer.has_choices()) {
      climb_down(retainer);
    }
    consider({});
    best_.value().rounds = std::move(schedule_.rounds);
    return std::move(best_).value();
  }

 private:
  double cost_to_beat() const {
    return best_ && best_->fits ? best_->cost : std::numeric_limits<double>::infinity();
  }

  // See Note [Ladder of capacities].
  void climb_down(const Retainer& retainer) {
    const auto unlimited =
        retainer.choose(INT64_MAX, false, std::numeric_limits<double>::infinity());
    const auto top = static_cast<double>(retainer.peak_bytes(unlimited.value_or(Retention{})));
    Retention previous;
    const auto try_rung = [&](int64_t capacity) {
      auto retention = capacity >= static_cast<int64_t>(top)
                           ? unlimited
                           : retainer.choose(capacity, limits_.may_spill, cost_to_beat());
      if (retention && *retention != previous) {
        consider(*retention);
        previous = std::move(*retention);
      }
    };
    for (int rung = 0; rung < kRungs; ++rung) {
      const double share = std::pow(kRung, rung);
      // A rung just above the budget can still give a retention that stays below it.
      if (share * kRung * top <= static_cast<double>(limits_.bytes)) {
        try_rung(static_cast<int64_t>(share * top));
      }
    }
    try_rung(0);
  }

  void consider(const Retention& retention) {
    Plan plan = assemble(program_, schedule_, costs_, retention, limits_);
    if (!best_ || is_better(plan, *best_)) {
      best_ = std::move(plan);
    }
  }

  Limits limits_;
  std::shared_ptr<Program> program_;
  std::vector<OpCost> costs_;
  Schedule schedule_;
  std::optional<Plan> best_;
};

using Key = std::vector<int64_t>;

/// Everything that a plan depends on, in a numbering that ignores the rest of the graph.
Key key_of(const Subgraph& subgraph, std::span<const ValueId> roots, const Limits& limits) {
  const Graph& graph = subgraph.graph();
  Key key{limits.bytes,
          limits.micro_batch,
          limits.may_spill ? 1 : 0,
          limits.device,
          std::ssize(subgraph.leaves()),
          std::ssize(subgraph.nodes()),
          limits.spread.rank,
          limits.spread.size,
          std::ssize(limits.spread.bounds)};
  for (const auto& [rows, bounds] : limits.spread.bounds) {
    key.insert(key.end(), bounds.begin(), bounds.end());
  }
  std::vector<int32_t> number(graph.value_count(), kNone);
  int32_t next = 0;
  for (const ValueId leaf : subgraph.leaves()) {
    number[leaf] = next++;
    key.insert(key.end(), {static_cast<int64_t>(graph.producer(leaf).id),
                           leaf - graph.node(graph.value(leaf).node).first_result,
                           graph.value(leaf).is_spilled ? 1 : 0});
  }
  for (const NodeId id : subgraph.nodes()) {
    const Node& node = graph.node(id);
    const Cut cut = subgraph.cut(id);
    key.insert(key.end(), {static_cast<int64_t>(node.signature->id), cut.dim, cut.rows, cut.inner});
    const auto operands = graph.operands(id);
    for (size_t i = 0; i < operands.size(); ++i) {
      key.push_back(node.signature->operands[i].shape_only ? kNone : number[operands[i]]);
    }
    for (size_t r = 0; r < node.signature->results.size(); ++r, ++next) {
      const auto value = static_cast<ValueId>(node.first_result + r);
      number[value] = graph.value(value).is_known ? number[value] : next;
    }
  }
  for (const ValueId root : roots) {
    key.push_back(number[root]);
  }
  return key;
}

}  // namespace

Plan make_plan(const Subgraph& subgraph, std::span<const ValueId> roots, const Limits& limits) {
  Limits resident = limits;
  resident.may_spill = false;
  resident.spread = {};
  Plan unsplit = Search(subgraph, roots, resident, false).run();
  unsplit.unsplit_bytes = unsplit.peak_bytes;
  const int64_t rows = subgraph.most_rows();
  const bool may_run_whole = !limits.spread && rows <= limits.micro_batch;
  if (may_run_whole && unsplit.fits) {
    return unsplit;
  }
  Plan plan = Search(subgraph, roots, limits, true).run();
  plan.unsplit_bytes = unsplit.peak_bytes;
  const bool whole_needs_less = may_run_whole && unsplit.least_bytes < plan.least_bytes;
  return !plan.fits && whole_needs_less ? std::move(unsplit) : std::move(plan);
}

std::shared_ptr<const Plan> cached_plan(const Subgraph& subgraph, std::span<const ValueId> roots,
                                        const Limits& limits) {
  struct Entry {
    Key key;
    std::shared_ptr<const Plan> plan;
  };
  static std::mutex mutex;
  // Most recently used first. Never destroyed: a front end's signatures may not outlive it at exit.
  static auto& entries = *new std::list<Entry>;

  Key key = key_of(subgraph, roots, limits);
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = std::ranges::find(entries, key, &Entry::key); found != entries.end()) {
      entries.splice(entries.begin(), entries, found);
      return found->plan;
    }
  }
  auto plan = std::make_shared<const Plan>(make_plan(subgraph, roots, limits));
  const std::scoped_lock lock(mutex);
  size_t words = 0;
  size_t kept = 0;
  std::erase_if(entries, [&](const Entry& entry) {
    words += entry.key.size();
    return ++kept >= kCachedPlans || words > kCachedWords;
  });
  entries.push_front({std::move(key), plan});
  return plan;
}

}  // namespace wholebatch::plan
