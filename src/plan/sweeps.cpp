// Grouping barriers into sweeps.
//
// An op's level is the number of barriers on the longest path to it. A barrier can run at any level
// from its own to the one before its first user's, and takes the one at which most of its work is
// done anyway. That is how a loss is summed in the sweep of its backward pass. The barriers of one
// level then form a sweep for each axis.

#include <map>
#include <queue>
#include <ranges>
#include <set>
#include <utility>

#include "plan/schedule.h"

namespace wholebatch::plan {
namespace {

constexpr int32_t kNever = INT32_MAX;
/// A barrier looks at this many ops of earlier levels for work that it can share.
constexpr int kLookBack = 256;

struct LevelledGroup {
  int32_t level = 0;
  Group barriers;
};

class Grouper {
 public:
  Grouper(const Program& program, const std::vector<OpCost>& costs)
      : program_(program),
        level_(program.ops.size()),
        depth_(program.ops.size()),
        runs_at_(program.ops.size(), kNever),
        visits_(program.ops.size(), kNone),
        has_sweep_(program.axes.size()) {
    for (const OpId id : program.op_ids()) {
      for (const SlotId input : program.inputs[id]) {
        const Slot& slot = program.slots[input];
        const bool crosses = program.ops[slot.op].cut && !slot.split;
        level_[id] = std::max(level_[id], level_[slot.op] + (crosses ? 1 : 0));
        depth_[id] = std::max(depth_[id], slot.split ? depth_[slot.op] : 0);
      }
      depth_[id] += costs[id].work;
    }
  }

  std::vector<LevelledGroup> run() && {
    std::vector<std::vector<OpId>> by_level;
    int32_t last = 0;
    for (const OpId id : std::views::reverse(program_.op_ids())) {
      by_level.resize(std::max<size_t>(by_level.size(), level_[id] + 1));
      by_level[level_[id]].push_back(id);
      last = program_.ops[id].is_barrier ? std::max(last, level_[id]) : last;
    }
    deadline_.assign(program_.slots.size(), last + 1);
    // Going down the levels, every user of a barrier is placed before the barrier is.
    for (const auto& ops : std::views::reverse(by_level)) {
      for (const OpId id : ops) {
        if (runs_at_[id] != kNever) {
          require_inputs(id, runs_at_[id]);
        }
      }
      place_barriers(ops);
      for (const OpId id : ops) {
        if (!program_.ops[id].cut) {
          require_inputs(id, deadline_of(id, last + 1));
        }
      }
    }
    std::vector<LevelledGroup> groups;
    for (auto& [key, barriers] : groups_) {
      std::ranges::sort(barriers);
      groups.push_back({key.first, std::move(barriers)});
    }
    std::ranges::sort(groups, {}, [](const LevelledGroup& group) { return group.barriers[0]; });
    return groups;
  }

 private:
  int32_t deadline_of(OpId id, int32_t otherwise) const {
    for (const SlotId slot : program_.results(id)) {
      otherwise = std::min(otherwise, deadline_[slot]);
    }
    return otherwise;
  }

  void require_inputs(OpId id, int32_t level) {
    for (const SlotId input : program_.inputs[id]) {
      const Slot& slot = program_.slots[input];
      int32_t& due = slot.split ? runs_at_[slot.op] : deadline_[input];
      due = std::min(due, level);
    }
  }

  void place_barriers(const std::vector<OpId>& ops) {
    std::vector<std::pair<int32_t, OpId>> by_slack;
    for (const OpId id : ops) {
      if (program_.ops[id].is_barrier) {
        by_slack.emplace_back(deadline_of(id, kNever) - 1, id);
      }
    }
    std::ranges::stable_sort(by_slack, {}, &std::pair<int32_t, OpId>::first);
    for (const auto& [latest, id] : by_slack) {
      place(id, latest > level_[id] ? best_level(id, latest) : level_[id]);
    }
  }

  /// Whether the barrier gathers what only later sweeps compute anyway, as where the user's own
  /// checkpointing repeats a layer in the backward pass.
  bool gathers_for_later(OpId barrier, int32_t latest) const {
    if (program_.ops[barrier].kind != Op::Kind::Gather) {
      return false;
    }
    for (OpId id = barrier; !program_.inputs[id].empty();) {
      const Slot& input = program_.slots[program_.inputs[id][0]];
      if (!input.split || level_[input.op] != level_[barrier]) {
        return false;
      }
      id = input.op;
      if (runs_at_[id] != kNever) {
        return runs_at_[id] > latest;
      }
    }
    return false;
  }

  int32_t best_level(OpId barrier, int32_t latest) {
    const std::set<int32_t>& levels = has_sweep_[program_.ops[barrier].axis];
    if (const auto after = levels.upper_bound(latest);
        after != levels.begin() && gathers_for_later(barrier, latest)) {
      return *std::prev(after);
    }
    std::map<int32_t, double> shared;
    std::vector<OpId> stack{barrier};
    for (int earlier = 0; !stack.empty() && earlier < kLookBack;) {
      const OpId id = stack.back();
      stack.pop_back();
      if (runs_at_[id] <= latest) {
        shared[runs_at_[id]] += depth_[id];
        continue;
      }
      earlier += level_[id] < level_[barrier] ? 1 : 0;
      for (const SlotId input : program_.inputs[id]) {
        const Slot& slot = program_.slots[input];
        if (slot.split && std::exchange(visits_[slot.op], barrier) != barrier) {
          stack.push_back(slot.op);
        }
      }
    }
    if (!shared.empty()) {
      return std::ranges::max_element(shared, {}, [](const auto& entry) { return entry.second; })
          ->first;
    }
    return !levels.empty() && *levels.begin() <= latest ? *levels.begin() : level_[barrier];
  }

  /// Ops of earlier levels are only told, and pass it on when their level comes.
  void place(OpId barrier, int32_t level) {
    const AxisId axis = program_.ops[barrier].axis;
    groups_[{level, axis}].push_back(barrier);
    has_sweep_[axis].insert(level);
    runs_at_[barrier] = std::min(runs_at_[barrier], level);
    for (std::vector<OpId> stack{barrier}; !stack.empty();) {
      const OpId id = stack.back();
      stack.pop_back();
      for (const SlotId input : program_.inputs[id]) {
        const Slot& slot = program_.slots[input];
        if (slot.split && level < runs_at_[slot.op] && level_[slot.op] == level_[barrier]) {
          runs_at_[slot.op] = level;
          stack.push_back(slot.op);
        }
      }
      require_inputs(id, level);
    }
  }

  const Program& program_;
  std::vector<int32_t> level_;
  /// The cost of the longest chain of split ops that ends in an op.
  std::vector<double> depth_;
  /// For each split op, the lowest level so far at which a sweep needs it.
  std::vector<int32_t> runs_at_;
  std::vector<OpId> visits_;
  /// For each whole slot, the level by which it must exist.
  std::vector<int32_t> deadline_;
  /// For each axis, the levels so far.
  std::vector<std::set<int32_t>> has_sweep_;
  std::map<std::pair<int32_t, AxisId>, Group> groups_;
};

// Of the sweeps that can run, the deepest goes first. So one task of a meta-batch is finished,
// and its state freed, before the next begins.
std::vector<Group> deepest_first(const Program& program, std::vector<LevelledGroup> groups) {
  std::vector<int32_t> group_of(program.ops.size(), kNone);
  std::vector<size_t> missing_barriers;
  for (int32_t group = 0; group < std::ssize(groups); ++group) {
    missing_barriers.push_back(groups[group].barriers.size());
    std::ranges::for_each(groups[group].barriers, [&](OpId id) { group_of[id] = group; });
  }
  std::vector<int32_t> missing_inputs(program.ops.size());
  std::vector<OpId> runnable;
  for (const OpId id : program.op_ids()) {
    missing_inputs[id] = static_cast<int32_t>(program.inputs[id].size());
    if (missing_inputs[id] == 0) {
      runnable.push_back(id);
    }
  }
  const auto provide = [&](OpId id, bool split) {
    for (const SlotId slot : program.results(id)) {
      if (static_cast<bool>(program.slots[slot].split) == split) {
        std::ranges::copy_if(program.readers[slot], std::back_inserter(runnable),
                             [&](OpId reader) { return --missing_inputs[reader] == 0; });
      }
    }
  };

  std::priority_queue<std::pair<int32_t, int32_t>> ready;
  std::vector<Group> order;
  while (true) {
    while (!runnable.empty()) {
      const OpId id = runnable.back();
      runnable.pop_back();
      provide(id, /*split=*/static_cast<bool>(program.ops[id].cut));
      if (const int32_t group = group_of[id]; group != kNone && --missing_barriers[group] == 0) {
        ready.emplace(groups[group].level, -group);
      }
    }
    if (ready.empty()) {
      return order;
    }
    order.push_back(std::move(groups[-ready.top().second].barriers));
    ready.pop();
    std::ranges::for_each(order.back(), [&](OpId id) { provide(id, /*split=*/false); });
  }
}

}  // namespace

std::vector<Group> group_barriers(const Program& program, const std::vector<OpCost>& costs) {
  return deepest_first(program, Grouper(program, costs).run());
}

}  // namespace wholebatch::plan
