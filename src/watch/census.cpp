#include "watch/census.h"

#include <c10/util/hash.h>

#include "aten/storage.h"
#include "watch/host_count.h"

namespace wholebatch::watch {
namespace {

/// A path that leads to less, and to no tensor, is charged to its parent.
constexpr int64_t kLeastBytes = 4 << 10;
constexpr uint64_t kGradLabel = UINT64_MAX;

}  // namespace

const Holder* Census::find(uint64_t path) const {
  const auto found = by_path.find(path);
  return found == by_path.end() ? nullptr : &holders[found->second];
}

CensusTaker::Id CensusTaker::add(Id parent, uint64_t label, const void* object) {
  const uint64_t above = parent == Holder::kRoot ? 0 : entries_[parent].path;
  entries_.push_back({c10::twang_mix64(c10::twang_mix64(above) ^ label), object, 0, parent, 0});
  return size() - 1;
}

void CensusTaker::add_tensor(Id id, const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return;
  }
  weigh(id, tensor);
  if (const at::Tensor* grad = avoids_autograd_ ? nullptr : grad_of(tensor)) {
    weigh(add(id, kGradLabel, nullptr), *grad);
  }
}

void CensusTaker::weigh(Id id, const at::Tensor& tensor) {
  Weight weight;
  weight[Held::Tensors] = 1;
  weight[Held::Nodes] = avoids_autograd_ ? 0 : count_history(tensor, sequence_, nodes_);
  for (const StorageId storage : storages_of(tensor)) {
    const int64_t bytes = bytes_with_data(storage);
    if (bytes == 0 || !storages_.insert(storage).second) {
      continue;
    }
    const bool is_host = storage->device().is_cpu();
    const bool is_foreign = is_host && !HostCount::includes(address_of(storage));
    const auto origin = origins_.find(storage);
    weight[is_host ? Held::HostBytes : Held::DeviceBytes] += bytes;
    weight[Held::ForeignBytes] += is_foreign ? bytes : 0;
    weight[Held::Storages] += origin != origins_.end() && origin->second.is_fresh ? 0 : 1;
    counted_allocations_ += is_foreign ? 0 : 1;
  }
  holdings_.emplace(id, Holding{&tensor, weight});
}

Census CensusTaker::finish() {
  constexpr int32_t kDropped = -2;
  constexpr int32_t kKept = -3;
  std::vector<int32_t> place(entries_.size(), kDropped);
  for (const auto& [id, holding] : holdings_) {
    place[id] = kKept;
  }
  for (Id id = size() - 1; id >= 0; --id) {
    const Entry& entry = entries_[id];
    if (entry.bytes >= kLeastBytes || entry.parent == Holder::kRoot) {
      place[id] = kKept;
    }
    if (entry.parent != Holder::kRoot) {
      entries_[entry.parent].bytes += entry.bytes;
      place[entry.parent] = place[id] == kKept ? kKept : place[entry.parent];
    }
  }

  Census census{.counted_allocations = counted_allocations_};
  std::vector<int64_t> object_bytes;
  for (Id id = 0; id < size(); ++id) {
    if (place[id] == kDropped) {
      continue;
    }
    const Entry& entry = entries_[id];
    const int32_t parent = entry.parent == Holder::kRoot ? Holder::kRoot : place[entry.parent];
    Holder holder{entry.path, parent, entry.members, id >= first_far_};
    holder.object = entry.object;
    if (const auto holding = holdings_.find(id); holding != holdings_.end()) {
      holder.tensor = holding->second.tensor;
      holder.weight = holding->second.weight;
      holder.history = avoids_autograd_ ? std::nullopt : history_edge(*holder.tensor);
    }
    census.by_path[entry.path] = place[id] = static_cast<int32_t>(census.holders.size());
    census.holders.push_back(holder);
    object_bytes.push_back(entry.bytes);
  }
  for (auto i = std::ssize(census.holders) - 1; i >= 0; --i) {
    Holder& holder = census.holders[i];
    holder.weight[Held::ObjectBytes] = object_bytes[i];
    (holder.parent == Holder::kRoot ? census.total : census.holders[holder.parent].weight) +=
        holder.weight;
  }
  return census;
}

}  // namespace wholebatch::watch
