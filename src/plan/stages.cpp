// Ending a sweep between layers.
//
// One sweep over a whole network has every accumulator open until its last micro-batch. In half
// precision those are twice as large as the gradients, and with deliveries no gradient need stay at
// all. So a sweep's barriers can be divided among several sweeps, in their order, each of which
// finishes its own totals. What the later ones need of the earlier is for retention to decide.
//
// A sweep also has all its remote weights at once, and its first gradient needs the whole forward
// pass. So where there are such weights, all its ops are divided, and a part may end in no barrier.

#include <map>
#include <numeric>
#include <set>

#include "plan/schedule.h"

namespace wholebatch::plan {
namespace {

/// For each op, the bytes of split values from `first` on that are made by then, and read later. A
/// reader that comes more than `reach` ops after its value does not count.
std::vector<int64_t> crossing_bytes(const Program& program, OpId first, OpId last, OpId reach) {
  std::vector<int64_t> bytes(last - first + 2);
  for (OpId id = first; id <= last; ++id) {
    for (const SlotId slot : program.results(id)) {
      const auto readers = program.readers[slot];
      const auto end = std::ranges::upper_bound(readers, int64_t{id} + reach);
      if (program.slots[slot].split && end != readers.begin()) {
        bytes[id - first] += program.slots[slot].bytes;
        bytes[std::min(*std::prev(end), last + 1) - first] -= program.slots[slot].bytes;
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

/// `opened` is the memory that each op adds to its part.
void divide(const Program& program, const Group& group, const std::vector<int64_t>& opened,
            int64_t most, OpId reach, std::vector<Group>& sweeps) {
  if (std::reduce(opened.begin(), opened.end()) <= most) {
    sweeps.push_back(group);
    return;
  }
  // The activations before the first gradient cross every place alike.
  const auto largest = std::ranges::max(opened);
  const auto is_gradient = [&](int64_t bytes) { return bytes > largest / 4096; };
  const OpId first = group[std::ranges::find_if(opened, is_gradient) - opened.begin()];
  const std::vector<int64_t> crossing = crossing_bytes(program, first, group.back(), reach);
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

/// For each slot, whether it is a remote weight, or is made from one with little work, as a cast
/// is.
std::vector<bool> find_remote_weights(const Program& program) {
  std::vector<bool> is_remote(program.slots.size());
  for (const OpId id : program.op_ids()) {
    const Op& op = program.ops[id];
    if (op.kind != Op::Kind::Compute || op.cut || op.signature->flops > 0) {
      continue;
    }
    const auto inputs = program.inputs[id];
    const bool follows = std::ranges::any_of(inputs, [&](SlotId slot) { return is_remote[slot]; });
    for (const SlotId slot : program.results(id)) {
      is_remote[slot] = follows || (op.signature->is_remote && inputs.empty());
    }
  }
  return is_remote;
}

/// `cone` has the ops that the sweep of `barriers` is the first to run.
void divide_at_weights(const Program& program, const Group& barriers, const Group& cone,
                       const std::vector<bool>& is_remote, int64_t most,
                       std::vector<Group>& sweeps) {
  const std::vector<int64_t> accumulators = opened_bytes(program, barriers);
  std::vector<int64_t> opened;
  // For each weight, the sum at which it last counted. One that is read soon again is still there.
  std::map<SlotId, int64_t> counted_at;
  int64_t sum = 0;
  for (size_t barrier = 0; const OpId id : cone) {
    const int64_t before = sum;
    sum += barrier < barriers.size() && barriers[barrier] == id ? accumulators[barrier++] : 0;
    for (const SlotId input : program.inputs[id]) {
      if (is_remote[input] && (!counted_at.contains(input) || sum - counted_at[input] > most)) {
        counted_at[input] = sum += program.slots[input].bytes;
      }
    }
    opened.push_back(sum - before);
  }
  // What the forward pass saves for the backward pass crosses every place, and tells of none.
  const int64_t length = cone.back() - cone.front() + 1;
  const int64_t parts = sum / std::max({most, std::ranges::max(opened), int64_t{1}}) + 1;
  std::vector<Group> divided;
  divide(program, cone, opened, most, static_cast<OpId>(2 * length / parts), divided);
  for (Group& part : divided) {
    const OpId last = part.back();
    const auto is_read_later = [&](SlotId slot) {
      return program.slots[slot].split && !program.readers[slot].empty() &&
             program.readers[slot].back() > last;
    };
    std::erase_if(part, [&](OpId id) {
      return program.ops[id].is_barrier ? !std::ranges::binary_search(barriers, id)
                                        : std::ranges::none_of(program.results(id), is_read_later);
    });
    if (!part.empty()) {
      sweeps.push_back(std::move(part));
    }
  }
}

}  // namespace

std::vector<Group> divide_sweeps(const Program& program, std::vector<Group> sweeps, int parts) {
  if (parts == 1) {
    return sweeps;
  }
  int64_t all = 0;
  bool has_remote = false;
  for (const Op& op : program.ops) {
    if (op.kind == Op::Kind::Total) {
      all += program.slots[op.first_result].accumulator_bytes();
    } else if (op.signature != nullptr && op.signature->is_remote) {
      all += program.slots[op.first_result].bytes;
      has_remote = true;
    }
  }
  const std::vector<bool> is_remote = find_remote_weights(program);
  std::vector<bool> has_run(program.ops.size());
  ConeFinder cones(program);
  std::vector<Group> divided;
  for (const Group& group : sweeps) {
    // Only what is summed or stored tells a sliding axis which rows to make.
    if (!has_remote || program.axes[program.ops[group[0]].axis].slides) {
      divide(program, group, opened_bytes(program, group), all / parts, INT32_MAX, divided);
      continue;
    }
    const Group& cone = cones.find(group, [&](SlotId id) { return has_run[program.slots[id].op]; });
    divide_at_weights(program, group, cone, is_remote, all / parts, divided);
    std::ranges::for_each(cone, [&](OpId id) { has_run[id] = true; });
  }
  return divided;
}

}  // namespace wholebatch::plan
