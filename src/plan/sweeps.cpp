// Grouping barriers into sweeps.
//
// An op's level is the number of barriers on the longest path to it. A barrier can run at any level
// from its own to the one before its first user's, and takes the one at which most of its work is
// done anyway. That is how a loss is summed in the sweep of its backward pass. The barriers of one
// level then form a sweep for each connected part.

#include <map>
#include <numeric>
#include <queue>
#include <ranges>

#include "plan/schedule.h"

namespace wholebatch::plan {
namespace {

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
        parent_(program.ops.size()),
        covers_(program.ops.size()),
        visits_(program.ops.size(), kNone) {
    std::iota(parent_.begin(), parent_.end(), 0);
    for (OpId id = 0; id < std::ssize(program.ops); ++id) {
      for (const SlotId input : program.ops[id].inputs) {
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
    for (OpId id = 0; id < std::ssize(program_.ops); ++id) {
      by_level.resize(std::max<size_t>(by_level.size(), level_[id] + 1));
      by_level[level_[id]].push_back(id);
      last = program_.is_barrier(id) ? std::max(last, level_[id]) : last;
    }
    deadline_.assign(program_.slots.size(), last + 1);
    // Going down the levels, every user of a barrier is placed before the barrier is.
    for (const auto& ops : std::views::reverse(by_level)) {
      place_barriers(ops);
      for (const OpId id : std::views::reverse(ops)) {
        if (!program_.ops[id].cut) {
          require_inputs(id, deadline_of(id, last + 1));
        }
      }
    }
    return collect();
  }

 private:
  /// A level at which an op is computed, and for which barrier.
  struct Cover {
    int32_t level;
    OpId barrier;
  };

  int32_t deadline_of(OpId id, int32_t otherwise) const {
    const Op& op = program_.ops[id];
    for (SlotId slot = op.first_result; slot < op.first_result + op.result_count; ++slot) {
      otherwise = std::min(otherwise, deadline_[slot]);
    }
    return otherwise;
  }

  void require_inputs(OpId id, int32_t level) {
    for (const SlotId input : program_.ops[id].inputs) {
      if (!program_.slots[input].split) {
        deadline_[input] = std::min(deadline_[input], level);
      }
    }
  }

  void place_barriers(const std::vector<OpId>& ops) {
    std::vector<std::pair<int32_t, OpId>> by_slack;
    for (const OpId id : std::views::reverse(ops)) {
      if (program_.is_barrier(id)) {
        by_slack.emplace_back(deadline_of(id, INT32_MAX) - 1, id);
      }
    }
    std::ranges::stable_sort(by_slack, {}, &std::pair<int32_t, OpId>::first);
    for (const auto& [latest, id] : by_slack) {
      place(id, latest > level_[id] ? best_level(id, latest) : level_[id]);
    }
  }

  int32_t best_level(OpId barrier, int32_t latest) {
    std::map<int32_t, double> shared{{level_[barrier], 0}};
    std::vector<OpId> stack{barrier};
    while (!stack.empty()) {
      const OpId id = stack.back();
      stack.pop_back();
      bool covered = false;
      for (const Cover cover : covers_[id]) {
        if (level_[barrier] <= cover.level && cover.level <= latest) {
          shared[cover.level] += depth_[id];
          covered = true;
        }
      }
      for (const SlotId input : program_.ops[id].inputs) {
        const Slot& slot = program_.slots[input];
        if (!covered && slot.split && std::exchange(visits_[slot.op], barrier) != barrier) {
          stack.push_back(slot.op);
        }
      }
    }
    return std::ranges::max_element(shared, {}, [](const auto& entry) { return entry.second; })
        ->first;
  }

  void place(OpId barrier, int32_t level) {
    placed_.push_back({level, barrier});
    std::vector<OpId> stack{barrier};
    while (!stack.empty()) {
      const OpId id = stack.back();
      stack.pop_back();
      auto& covers = covers_[id];
      const auto at = std::ranges::lower_bound(covers, level, std::greater<>(), &Cover::level);
      if (at != covers.end() && at->level == level) {
        parent_[root(barrier)] = root(at->barrier);
        continue;
      }
      covers.insert(at, {level, barrier});
      require_inputs(id, level);
      for (const SlotId input : program_.ops[id].inputs) {
        if (program_.slots[input].split) {
          stack.push_back(program_.slots[input].op);
        }
      }
    }
  }

  OpId root(OpId id) {
    while (parent_[id] != id) {
      id = parent_[id] = parent_[parent_[id]];
    }
    return id;
  }

  std::vector<LevelledGroup> collect() {
    std::ranges::sort(placed_, {}, &Cover::barrier);
    std::vector<LevelledGroup> groups;
    std::map<OpId, size_t> index;
    for (const Cover placed : placed_) {
      const auto [entry, is_new] = index.try_emplace(root(placed.barrier), groups.size());
      if (is_new) {
        groups.push_back({placed.level, {}});
      }
      groups[entry->second].barriers.push_back(placed.barrier);
    }
    return groups;
  }

  const Program& program_;
  std::vector<int32_t> level_;
  /// The cost of the longest chain of split ops that ends in an op.
  std::vector<double> depth_;
  std::vector<OpId> parent_;
  /// For each op, from the highest level down.
  std::vector<std::vector<Cover>> covers_;
  std::vector<OpId> visits_;
  /// For each whole slot, the level by which it must exist.
  std::vector<int32_t> deadline_;
  std::vector<Cover> placed_;
};

// Of the sweeps that can run, the deepest goes first. So one task of a meta-batch is finished,
// and its state freed, before the next begins.
std::vector<Group> deepest_first(const Program& program, std::vector<LevelledGroup> groups) {
  std::vector<int32_t> missing(groups.size());
  std::vector<std::vector<int32_t>> waiting(program.slots.size());
  std::priority_queue<std::pair<int32_t, int32_t>> ready;
  const auto offer = [&](int32_t group) { ready.emplace(groups[group].level, -group); };
  ConeFinder cones(program);
  for (int32_t group = 0; group < std::ssize(groups); ++group) {
    for (const OpId id : cones.find(groups[group].barriers, [](SlotId) { return false; })) {
      for (const SlotId input : program.ops[id].inputs) {
        if (!program.slots[input].split &&
            (waiting[input].empty() || waiting[input].back() != group)) {
          waiting[input].push_back(group);
          ++missing[group];
        }
      }
    }
    if (missing[group] == 0) {
      offer(group);
    }
  }

  std::vector<size_t> missing_inputs(program.ops.size());
  std::vector<OpId> finished;
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    missing_inputs[id] = program.ops[id].inputs.size();
    if (!program.ops[id].cut && missing_inputs[id] == 0) {
      finished.push_back(id);
    }
  }
  std::vector<Group> order;
  while (true) {
    while (!finished.empty()) {
      const OpId id = finished.back();
      finished.pop_back();
      for (SlotId slot = program.ops[id].first_result; const Slot& result : program.results(id)) {
        for (const OpId reader : result.readers) {
          if (!program.ops[reader].cut && --missing_inputs[reader] == 0) {
            finished.push_back(reader);
          }
        }
        for (const int32_t group : waiting[slot++]) {
          if (--missing[group] == 0) {
            offer(group);
          }
        }
      }
    }
    if (ready.empty()) {
      return order;
    }
    finished = groups[-ready.top().second].barriers;
    ready.pop();
    order.push_back(finished);
  }
}

}  // namespace

std::vector<Group> group_barriers(const Program& program, const std::vector<OpCost>& costs) {
  return deepest_first(program, Grouper(program, costs).run());
}

}  // namespace wholebatch::plan
