#include "plan/planner.h"

#include <chrono>
#include <list>
#include <mutex>

#include "ir/verify.h"
#include "passes/locals.h"
#include "plan/search.h"
#include "plan/trial.h"

namespace wholebatch::plan {
namespace {

constexpr size_t kCachedPlans = 64;
constexpr size_t kCachedWords = size_t{1} << 21;

using Key = std::vector<int32_t>;

/// Everything that a plan depends on.
Key key_of(const Graph& graph, const Limits& limits) {
  Key key;
  const auto add = [&](std::initializer_list<int64_t> words) {
    for (const int64_t word : words) {
      key.insert(key.end(), {static_cast<int32_t>(word), static_cast<int32_t>(word >> 32)});
    }
  };
  const std::vector<int64_t> shared =
      limits.sharing != nullptr ? limits.sharing->key() : std::vector<int64_t>();
  add({limits.bytes, limits.micro_batch, limits.may_spill ? 1 : 0, limits.device, limits.split_rows,
       limits.may_cut ? 1 : 0, static_cast<int64_t>(trial().seed), trial().batch_slides ? 1 : 0,
       graph.node_count(), std::ssize(graph.marks()), std::ssize(shared),
       limits.fixed ? std::ssize(*limits.fixed) : -1});
  std::ranges::for_each(shared, [&](int64_t word) { add({word}); });
  for (const auto& [rows, size] : limits.fixed.value_or(MicroBatches())) {
    add({rows, size});
  }
  add({std::ssize(limits.deliveries), limits.form.has_locals ? 1 : 0, limits.form.parts});
  for (const auto& [root, overwritten] : limits.deliveries) {
    add({root, std::ssize(overwritten)});
    std::ranges::copy(overwritten, std::back_inserter(key));
  }
  for (const auto& [value, mark] : graph.marks()) {
    add({value, mark[0].dim, mark[0].rows, mark[0].inner, mark[1].dim, mark[1].rows,
         mark[1].inner});
  }
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph.node(id);
    add({static_cast<int64_t>(node.signature->id << 2 | static_cast<uint64_t>(node.kind))});
    if (node.kind != Node::Kind::Call) {
      const Value& value = graph.value(node.first_result);
      key.push_back(value.result << 2 | (value.is_spilled ? 2 : 0) | (value.is_data ? 1 : 0));
    }
    std::ranges::copy(graph.operands(id), std::back_inserter(key));
  }
  std::ranges::copy(graph.roots, std::back_inserter(key));
  key.shrink_to_fit();
  return key;
}

class Stopwatch {
 public:
  Stopwatch() = default;
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() {
    add_planning_seconds(std::chrono::duration<double>(Clock::now() - start_).count());
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

}  // namespace

Plan make_plan(const Graph& graph, const Limits& limits, const passes::Dialect& dialect,
               Refusal refusal) {
  dump("record", [&] { return to_string(graph, dialect.lines); });
  if (should_verify()) {
    verify(graph);
  }
  passes::Pieces pieces;
  Search search(graph, limits, dialect, pieces);
  std::optional<Plan> plan;
  if (const uint64_t seed = trial().seed; seed != 0) {
    std::mt19937_64 random(seed);
    plan = search.at_random(limits.bytes, random);
  }
  if (!plan) {
    plan = search.cheapest(limits.bytes);
  }
  if (!plan && refusal == Refusal::Quick) {
    return {};
  }
  if (!plan) {
    plan = search.floor();
  }
  plan->unsplit_bytes = search.unsplit_bytes();
  dump("plan", [&] {
    return "peak " + std::to_string(plan->peak_bytes) + " B of " + std::to_string(limits.bytes) +
           ", cost " + std::to_string(plan->cost) + "\n" + to_string(*plan, dialect.lines);
  });
  return std::move(*plan);
}

std::shared_ptr<const Plan> cached_plan(const Graph& graph, const Limits& limits,
                                        const passes::Dialect& dialect, Refusal refusal) {
  struct Entry {
    Key key;
    std::shared_ptr<const Plan> plan;
  };
  static std::mutex mutex;
  // Most recently used first. Never destroyed: a front end's signatures may not outlive it at exit.
  static auto& entries = *new std::list<Entry>;

  const Stopwatch stopwatch;
  Key key = key_of(graph, limits);
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = std::ranges::find(entries, key, &Entry::key); found != entries.end()) {
      if (found->plan->program || refusal == Refusal::Quick) {
        entries.splice(entries.begin(), entries, found);
        return found->plan;
      }
      entries.erase(found);
    }
  }
  auto plan = std::make_shared<const Plan>(make_plan(graph, limits, dialect, refusal));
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

bool has_lean_forms(const Graph& graph) {
  int64_t bytes = 0;
  for (NodeId id = 0; const bool is_copy : passes::find_weight_copies(graph)) {
    const Node& node = graph.node(id++);
    bytes += is_copy && !node.is_view() ? graph.bytes(node.first_result) : 0;
  }
  return bytes >= kLeastLeanBytes;
}

MicroBatches cautious_micro_batches(const Graph& graph, const Limits& limits) {
  // A backward pass may hold every value of the forward one, and some gradients beside the last.
  constexpr int64_t kMargin = 4;
  const passes::Tracker tracker(graph, graph.marks());
  std::map<int64_t, int64_t> row_bytes;
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    if (const Layout split = tracker.track(id).split(); split && graph.buffer(id) == id) {
      row_bytes[split.rows] += graph.bytes(id) / split.rows + 1;
    }
  }
  MicroBatches sizes;
  for (const auto& [rows, bytes] : row_bytes) {
    sizes[rows] = std::clamp<int64_t>(limits.bytes / kMargin / bytes, 1,
                                      std::min(rows, limits.most_at_once(rows)));
  }
  return sizes;
}

}  // namespace wholebatch::plan
