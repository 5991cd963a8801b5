#include "watch/growth.h"

#include <algorithm>
#include <array>
#include <map>

#include "aten/storage.h"

namespace wholebatch::watch {
namespace {

using Kind = Growth::Kind;

/// Bytes of objects a step. Logging a few numbers at each step stays below it.
constexpr double kLeastObjectRate = 1 << 10;
/// What an autograd node takes with its edges and metadata. It differs by operator.
constexpr double kNodeBytes = 600;
/// The most tensors that `carrier_of` tries, since each costs a search of the autograd graph.
constexpr int kMostCandidates = 256;

/// What a holder gained in one interval, other than through children that it had at both ends.
struct Change {
  Weight weight;
  int64_t members = 0;

  /// False if only sizes changed, as they do when a tensor's shape follows the batch.
  bool is_structural() const {
    return members != 0 || weight[Held::Tensors] != 0 || weight[Held::Nodes] != 0;
  }
};

const Origin* origin_of(const Holder& holder, const Origins& origins) {
  if (holder.tensor != nullptr) {
    for (const StorageId storage : storages_of(*holder.tensor)) {
      if (const auto found = origins.find(storage); found != origins.end()) {
        return &found->second;
      }
    }
  }
  return nullptr;
}

std::vector<const void*> path_to(const Census& census, int32_t id) {
  std::vector<const void*> path;
  for (; id != Holder::kRoot; id = census.holders[id].parent) {
    path.push_back(census.holders[id].object);
  }
  std::ranges::reverse(path);
  return path;
}

class Comparison {
 public:
  Comparison(const Dated& first, const Dated& middle, const Dated& last, const Origins& origins)
      : censuses_{&first.census, &middle.census, &last.census},
        steps_{static_cast<double>(middle.step - first.step),
               static_cast<double>(last.step - middle.step)},
        holders_(last.census.holders),
        origins_(origins),
        changes_(holders_.size()) {
    for (int32_t id = 0; id < std::ssize(holders_); ++id) {
      measure(id, 0);
      measure(id, 1);
    }
  }

  std::vector<Growth> growths(bool is_far) {
    std::map<int32_t, Kind> claims;
    for (auto id = static_cast<int32_t>(holders_.size()) - 1; id >= 0; --id) {
      if (holders_[id].is_far != is_far) {
        continue;
      }
      if (const auto kind = kind_of(id)) {
        claims.emplace(id, *kind);
      } else {
        pass_up(id);
      }
    }
    const auto below = tensors_below(claims);
    std::vector<Growth> growths;
    growths.reserve(claims.size());
    for (const auto& [id, kind] : claims) {
      growths.push_back(kind == Kind::History ? history(id) : describe(id, kind, below.at(id)));
    }
    return growths;
  }

 private:
  const Holder* at(int32_t id, size_t census) const {
    return censuses_.at(census)->find(holders_[id].path);
  }

  void measure(int32_t id, size_t interval) {
    const Holder* before = at(id, interval);
    const Holder* after = at(id, interval + 1);
    if (before == nullptr || after == nullptr) {
      return;
    }
    const Weight gain = after->weight - before->weight;
    changes_[id].at(interval) = {gain, after->members - before->members};
    if (const int32_t parent = holders_[id].parent; parent != Holder::kRoot) {
      changes_[parent].at(interval).weight -= gain;
    }
  }

  /// Charges a holder's unsteady change to its parent. A linked list or a table of lists grows in
  /// another child at each step, so only the parent grows steadily.
  void pass_up(int32_t id) {
    const int32_t parent = holders_[id].parent;
    if (parent == Holder::kRoot || holders_[parent].parent == Holder::kRoot) {
      return;
    }
    for (size_t interval = 0; interval < steps_.size(); ++interval) {
      if (const Change& change = changes_[id].at(interval); change.is_structural()) {
        changes_[parent].at(interval).weight += change.weight;
        changes_[parent].at(interval).members += change.members;
      }
    }
  }

  double rate(int32_t id, Held held) const {
    const auto& [first, second] = changes_[id];
    return static_cast<double>(first.weight[held] + second.weight[held]) / (steps_[0] + steps_[1]);
  }

  bool grows(int32_t id, Held held) const {
    const auto& [first, second] = changes_[id];
    return is_steady(static_cast<double>(first.weight[held]) / steps_[0],
                     static_cast<double>(second.weight[held]) / steps_[1]);
  }

  std::optional<Kind> kind_of(int32_t id) const {
    if (grows(id, Held::Storages)) {
      return Kind::Tensors;
    }
    if (grows(id, Held::Nodes)) {
      return holders_[id].tensor != nullptr ? Kind::History : Kind::Tensors;
    }
    if (grows(id, Held::HostBytes) || grows(id, Held::DeviceBytes)) {
      return Kind::Swelling;
    }
    if (grows(id, Held::ObjectBytes) && rate(id, Held::ObjectBytes) >= kLeastObjectRate) {
      return Kind::Objects;
    }
    return grows(id, Held::Tensors) ? std::optional(Kind::Aliases) : std::nullopt;
  }

  /// `claims` are the holders that grow. Assigns each tensor to the nearest one above it.
  std::map<int32_t, std::vector<int32_t>> tensors_below(const std::map<int32_t, Kind>& claims) {
    std::map<int32_t, std::vector<int32_t>> below;
    std::vector<int32_t> claim_of(holders_.size(), Holder::kRoot);
    for (int32_t id = 0; id < std::ssize(holders_); ++id) {
      if (claims.contains(id)) {
        below[claim_of[id] = id];
      } else if (holders_[id].parent != Holder::kRoot) {
        claim_of[id] = claim_of[holders_[id].parent];
      }
      if (claim_of[id] != Holder::kRoot && holders_[id].tensor != nullptr) {
        below[claim_of[id]].push_back(id);
      }
    }
    return below;
  }

  Growth describe(int32_t id, Kind kind, const std::vector<int32_t>& tensors) const {
    Growth growth{kind, path_to(*censuses_[2], id)};
    std::vector<const Origin*> origins;
    for (const int32_t tensor : tensors) {
      if (const Origin* origin = origin_of(holders_[tensor], origins_)) {
        origins.push_back(origin);
      }
      for (const StorageId storage : storages_of(*holders_[tensor].tensor)) {
        if (rate(id, Held::DeviceBytes) > 0 && !storage->device().is_cpu()) {
          growth.device = storage->device();
        }
      }
    }
    growth.where = main_origin(origins).where;
    growth.nodes_per_step = std::max(rate(id, Held::Nodes), 0.0);
    growth.bytes_per_step = growth.device.is_cpu()
                                ? rate(id, Held::HostBytes) + rate(id, Held::ObjectBytes) +
                                      kNodeBytes * growth.nodes_per_step
                                : rate(id, Held::DeviceBytes);
    const bool widens = changes_[id][0].members > 0 && changes_[id][1].members > 0;
    const bool is_same_object = at(id, 0) != nullptr && at(id, 0)->object == holders_[id].object &&
                                at(id, 1)->object == holders_[id].object;
    // A linked list grows in depth, and each of its nodes has only a few members.
    constexpr int32_t kMostLinkMembers = 16;
    const bool deepens = holders_[id].members <= kMostLinkMembers && is_chain(id);
    growth.is_open_ended =
        kind == Kind::Objects ? (is_same_object && (widens || holders_[id].members == 0)) || deepens
                              : kind != Kind::Swelling && (widens || deepens);
    // Tensors that only move from one holder to another are no leak: no traced operator made
    // them, and the total number of storages stays the same.
    growth.is_open_ended &=
        kind != Kind::Tensors || !origins.empty() || holders_[id].is_far ||
        censuses_[1]->total[Held::Storages] > censuses_[0]->total[Held::Storages];
    return growth;
  }

  /// Whether each census found paths below the holder that are deeper than any before.
  bool is_chain(int32_t id) const {
    std::array<int32_t, 3> deepest{};
    for (size_t i = 0; i < censuses_.size(); ++i) {
      const std::vector<Holder>& holders = censuses_.at(i)->holders;
      const Holder* top = at(id, i);
      if (top == nullptr) {
        return false;
      }
      std::vector<int32_t> depth(holders.size(), 0);
      depth[top - holders.data()] = 1;
      for (size_t below = top - holders.data() + 1; below < holders.size(); ++below) {
        if (const int32_t parent = holders[below].parent; parent >= 0 && depth[parent] > 0) {
          deepest.at(i) = std::max(deepest.at(i), depth[below] = depth[parent] + 1);
        }
      }
    }
    return deepest[0] < deepest[1] && deepest[1] < deepest[2];
  }

  /// Whether what is at a path now was computed from what was there at the census before.
  bool descends(int32_t id, int32_t ancestor) const {
    const Holder* before = at(ancestor, 1);
    return before != nullptr && before->history &&
           descends_from(*holders_[id].tensor, *before->history);
  }

  /// The tensor that carries `id`'s history from step to step. A loss reaches the same growing
  /// graph as a hidden state does, but only the state is computed from its own earlier value.
  int32_t carrier_of(int32_t id) const {
    if (descends(id, id)) {
      return id;
    }
    for (int32_t other = 0, tried = 0; other < std::ssize(holders_); ++other) {
      const Holder* before = holders_[other].history ? at(other, 1) : nullptr;
      if (before != nullptr && before->history && before->history != holders_[other].history &&
          ++tried <= kMostCandidates && descends(other, other) && descends(id, other)) {
        return other;
      }
    }
    return id;
  }

  Growth history(int32_t id) const {
    const int32_t carrier = carrier_of(id);
    Growth growth{Kind::History, path_to(*censuses_[2], carrier)};
    growth.nodes_per_step = rate(id, Held::Nodes);
    growth.bytes_per_step = kNodeBytes * growth.nodes_per_step;
    if (const Origin* origin = origin_of(holders_[carrier], origins_)) {
      growth.where = origin->where;
    }
    growth.has_grad_with_graph = holders_[carrier].object == nullptr;
    return growth;
  }

  std::array<const Census*, 3> censuses_;
  std::array<double, 2> steps_;
  const std::vector<Holder>& holders_;
  const Origins& origins_;
  std::vector<std::array<Change, 2>> changes_;
};

}  // namespace

bool is_steady(double first_rate, double second_rate) {
  return first_rate > 0 && second_rate >= first_rate / 2;
}

std::vector<Growth> compare(const Dated& first, const Dated& middle, const Dated& last, bool is_far,
                            const Origins& origins) {
  return Comparison(first, middle, last, origins).growths(is_far);
}

std::vector<const void*> path_to_grad(const Census& census, const Origins& origins,
                                      const std::string& where) {
  for (int32_t id = 0; id < std::ssize(census.holders); ++id) {
    const Holder& holder = census.holders[id];
    const Origin* origin = holder.object == nullptr ? origin_of(holder, origins) : nullptr;
    if (origin == nullptr || !origin->is_grad_with_graph || origin->where != where) {
      continue;
    }
    // Only leaves made during the trace can be the ones that pile up.
    if (origin_of(census.holders[holder.parent], origins) != nullptr) {
      return path_to(census, id);
    }
  }
  return {};
}

Origin main_origin(const std::vector<const Origin*>& origins) {
  std::map<std::string, Origin> by_line;
  for (const Origin* origin : origins) {
    if (const auto [line, is_new] = by_line.try_emplace(origin->where, *origin); !is_new) {
      line->second.bytes += origin->bytes;
    }
  }
  const auto main = std::ranges::max_element(by_line, {}, [](const auto& line) {
    return std::pair(!line.first.empty(), line.second.bytes);
  });
  return main == by_line.end() ? Origin() : main->second;
}

}  // namespace wholebatch::watch
