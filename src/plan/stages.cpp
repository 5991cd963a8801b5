// Ending a sweep between layers.
//
// One sweep over a whole network has every accumulator open until its last micro-batch. In half
// precision those are twice as large as the gradients, and with deliveries no gradient need stay at
// all. So a sweep's barriers can be divided among several sweeps, in their order, each of which
// finishes its own totals. What the later ones need of the earlier is for retention to decide.

#include <numeric>
#include <set>

#include "plan/schedule.h"

namespace wholebatch::plan {
namespace {

/// For each op, the bytes of split values from `first` on that are made by then, and read later.
std::vector<int64_t> crossing_bytes(const Program& program, OpId first, OpId last) {
  std::vector<int64_t> bytes(last - first + 2);
  for (OpId id = first; id <= last; ++id) {
    for (const SlotId slot : program.results(id)) {
      if (const auto readers = program.readers[slot];
          program.slots[slot].split && !readers.empty()) {
        bytes[id - first] += program.slots[slot].bytes;
        bytes[std::min(readers.back(), last + 1) - first] -= program.slots[slot].bytes;
      }
    }
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

/// For each barrier, the bytes of the accumulators that no earlier one of the group opens.
std::vector<int64_t> opened_bytes(const Program& program, const Group& group) {
  std::vector<int64_t> opened;
  std::set<SlotId> open;
  for (const OpId id : group) {
    int64_t& bytes = opened.emplace_back();
    for (const SlotId slot : program.results(id)) {
      if (const SlotId total = program.slots[slot].total;
          total != kNone && open.insert(total).second) {
        bytes += program.slots[total].accumulator_bytes();
      }
    }
  }
  return opened;
}

void divide(const Program& program, const Group& group, int64_t most, std::vector<Group>& sweeps) {
  const std::vector<int64_t> opened = opened_bytes(program, group);
  if (std::reduce(opened.begin(), opened.end()) <= most) {
    sweeps.push_back(group);
    return;
  }
  // The activations before the first gradient cross every place alike.
  const auto largest = std::ranges::max(opened);
  const auto is_gradient = [&](int64_t bytes) { return bytes > largest / 4096; };
  const OpId first = group[std::ranges::find_if(opened, is_gradient) - opened.begin()];
  const std::vector<int64_t> crossing = crossing_bytes(program, first, group.back());
  const auto width_after = [&](size_t index) {
    return crossing[std::max(0, group[index] - first)];
  };
  for (size_t begin = 0; begin < group.size();) {
    // It ends at the narrowest place at which it is at least half full.
    size_t end = begin;
    size_t last = begin;
    bool is_half_full = false;
    for (int64_t bytes = 0; end < group.size(); ++end) {
      if (bytes > most / 4096 && bytes + opened[end] > most && opened[end] > most / 4096) {
        break;
      }
      bytes += opened[end];
      last = !is_half_full || width_after(end) <= width_after(last) ? end : last;
      is_half_full = 2 * bytes >= most;
    }
    end = end == group.size() ? end : last + 1;
    const auto part = std::span(group).subspan(begin, end - begin);
    sweeps.emplace_back(part.begin(), part.end());
    begin = end;
  }
}

}  // namespace

std::vector<Group> divide_sweeps(const Program& program, std::vector<Group> sweeps, int parts) {
  if (parts == 1) {
    return sweeps;
  }
  int64_t all = 0;
  for (const Op& op : program.ops) {
    all += op.kind == Op::Kind::Total ? program.slots[op.first_result].accumulator_bytes() : 0;
  }
  std::vector<Group> divided;
  for (const Group& group : sweeps) {
    divide(program, group, all / parts, divided);
  }
  return divided;
}

}  // namespace wholebatch::plan
