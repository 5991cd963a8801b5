#include "dist/rounds.h"

#include <utility>

namespace wholebatch::dist {
namespace {

using ir::Combiner;
using ir::kNone;
using ir::Signature;
using plan::Group;
using plan::Op;
using plan::OpId;
using plan::Program;
using plan::Slot;
using plan::SlotId;

/// Parts start at multiples of the widest element, after the packet's first byte.
constexpr int64_t kPartAlignment = 16;
/// A packet costs one collective whatever its dtypes, but every process receives every part. So
/// sums take it only if they come to no more than this on arrival, or are tiny.
constexpr int64_t kSmallSums = int64_t{256} << 10;
constexpr int64_t kTinySum = 64;
/// A round's large values travel in about this many collectives, whose buffers the budget must
/// hold.
constexpr int64_t kPortions = 8;
constexpr int64_t kLeastPortion = int64_t{1} << 20;
constexpr int64_t kMostPortion = int64_t{32} << 20;

int64_t rounded_up(int64_t bytes, int64_t step) { return (bytes + step - 1) / step * step; }

int64_t portion_of(int64_t bytes) {
  return std::clamp(bytes / kPortions, kLeastPortion, kMostPortion);
}

/// A whole value that a sweep leaves incomplete on each process.
struct Item {
  SlotId slot = kNone;
  Combiner combiner = Combiner::None;
  int64_t itemsize = 0;
  int64_t bytes = 0;
};

class RoundMaker {
 public:
  RoundMaker(const Spread& spread, int64_t rows) : spread_(spread), rows_(rows) {}

  Round run(const std::vector<Item>& items) && {
    if (items.empty()) {
      return {};
    }
    int64_t summed = 0;
    int64_t others = 0;
    for (const Item& item : items) {
      (can_be_summed(item) ? summed : others) += item.bytes;
    }
    round_.bucket_bytes = portion_of(summed);
    capacity_ = portion_of(others) / spread_.size;
    open_packet();
    for (const Item& item : items) {
      if (item.combiner == Combiner::None) {
        add_gather(item);
      } else if (can_be_summed(item) && summed * spread_.size > kSmallSums) {
        round_.sums.push_back(item.slot);
        round_.bucket_workspace += item.bytes < round_.bucket_bytes ? item.bytes : 0;
      } else {
        add_part({item.slot, 0, item.combiner}, item.bytes);
      }
    }
    round_.bucket_workspace = std::min(round_.bucket_workspace, round_.bucket_bytes);
    // What is sent, what arrives, and the backend's own copy of that.
    round_.packet_workspace =
        (2 * spread_.size + 1) * std::ranges::max(round_.packets, {}, &Packet::bytes).bytes;
    return std::move(round_);
  }

 private:
  /// Backends do not all add narrow integers.
  static bool can_be_summed(const Item& item) {
    return item.combiner == Combiner::Sum && item.bytes > kTinySum &&
           item.itemsize >= int64_t{sizeof(int32_t)};
  }

  void open_packet() { round_.packets.push_back({{}, kPartAlignment}); }

  void add_part(Packet::Part part, int64_t bytes) {
    if (const Packet& last = round_.packets.back();
        !last.parts.empty() && last.bytes - kPartAlignment + bytes > capacity_) {
      open_packet();
    }
    Packet& packet = round_.packets.back();
    part.offset = packet.bytes;
    packet.parts.push_back(part);
    packet.bytes += rounded_up(bytes, kPartAlignment);
  }

  void add_gather(const Item& item) {
    int64_t most = 0;
    for (int rank = 0; rank < spread_.size; ++rank) {
      most = std::max(most, spread_.share(rows_, rank).count);
    }
    const int64_t row = item.bytes / rows_;
    const int64_t step = std::max<int64_t>(1, capacity_ / std::max<int64_t>(1, row));
    for (int64_t begin = 0; begin < most; begin += step) {
      const int64_t count = std::min(step, most - begin);
      add_part({item.slot, 0, Combiner::None, {begin, count}}, count * row);
    }
  }

  const Spread& spread_;
  int64_t rows_;
  /// What one process may put into a packet.
  int64_t capacity_ = 0;
  Round round_;
};

/// For each sweep, what it completes, in that order.
std::vector<std::vector<Item>> find_items(const Program& program,
                                          const std::vector<Group>& sweeps) {
  std::vector<std::vector<Item>> items(sweeps.size());
  std::vector<bool> seen(program.slots.size());
  for (size_t sweep = sweeps.size(); sweep-- > 0;) {
    const auto add = [&](SlotId id, Combiner combiner) {
      const Signature::Result& type = program.slots[id].type();
      const bool widens = combiner != Combiner::None && type.sum_itemsize > 0;
      const int64_t itemsize = widens ? type.sum_itemsize : type.geometry.itemsize;
      if (!seen[id]) {
        seen[id] = true;
        items[sweep].push_back({id, combiner, itemsize, itemsize * type.geometry.numel()});
      }
    };
    for (size_t index = sweeps[sweep].size(); index-- > 0;) {
      const OpId id = sweeps[sweep][index];
      if (program.ops[id].kind == Op::Kind::Gather) {
        add(program.ops[id].first_result, Combiner::None);
        continue;
      }
      for (const SlotId slot : program.results(id)) {
        if (const Slot& result = program.slots[slot]; result.total != kNone) {
          add(result.total, result.signature->rule.combiners[result.result]);
        }
      }
    }
    std::ranges::reverse(items[sweep]);
  }
  return items;
}

}  // namespace

std::vector<Round> make_rounds(const Program& program, const std::vector<Group>& sweeps,
                               const Spread& spread) {
  std::vector<Round> rounds;
  for (const std::vector<Item>& items : find_items(program, sweeps)) {
    const int64_t rows = program.ops[sweeps[rounds.size()][0]].cut.rows;
    rounds.push_back(RoundMaker(spread, rows).run(items));
  }
  return rounds;
}

}  // namespace wholebatch::dist
