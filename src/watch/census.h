#pragma once

// Who holds what, at one moment.
//
// Note [Paths]
// A front end walks its objects breadth first from named roots, so each object, storage and
// autograd node is charged once, to its shortest path. Censuses are compared by path and not by
// identity, since a variable that is rebound at every step is still the same holder.

#include <ATen/core/Tensor.h>

#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "aten/history.h"
#include "watch/counts.h"
#include "watch/tracer.h"

namespace wholebatch::watch {

enum class Held : uint8_t {
  HostBytes,
  DeviceBytes,
  ForeignBytes,  ///< The part of `HostBytes` that `HostCount` does not include.
  ObjectBytes,   ///< The front end's own objects.
  Tensors,
  // These two leave out what the last step made, which depends on its batch.
  Storages,
  Nodes,
  End,
};

using Weight = Counts<Held>;

/// A path that leads to tensors, or to enough bytes to matter.
struct Holder {
  static constexpr int32_t kRoot = -1;

  uint64_t path;
  int32_t parent;
  /// How many objects it refers to.
  int32_t members;
  /// Its root is none of the user's variables.
  bool is_far;
  /// With all below it.
  Weight weight;
  std::optional<HistoryEdge> history;
  // These may be followed only until the user's code runs again. A `.grad` has no object.
  const void* object;
  const at::Tensor* tensor;
};

struct Census {
  const Holder* find(uint64_t path) const;

  /// Parents come first.
  std::vector<Holder> holders;
  std::unordered_map<uint64_t, int32_t> by_path;
  Weight total;
  /// How many of the allocations that were reached the gauges count.
  int64_t counted_allocations = 0;
};

class CensusTaker {
 public:
  using Id = int32_t;

  /// `sequence` is that of the first autograd node of the last step.
  CensusTaker(Origins origins, uint64_t sequence)
      : origins_(std::move(origins)), sequence_(sequence) {}

  /// `label` tells it from the other children of its parent.
  Id add(Id parent, uint64_t label, const void* object);
  void add_bytes(Id id, int64_t bytes) { entries_[id].bytes += bytes; }
  void add_member(Id id) { ++entries_[id].members; }
  void add_tensor(Id id, const at::Tensor& tensor);
  /// From now on, no `.grad` and no `grad_fn` is read.
  void avoid_autograd() { avoids_autograd_ = true; }
  /// What is added from now on is far.
  void leave_users_variables() { first_far_ = size(); }

  Id size() const { return static_cast<Id>(entries_.size()); }
  const void* object(Id id) const { return entries_[id].object; }

  Census finish();

  const Origins& origins() const { return origins_; }
  bool has_reached(const c10::StorageImpl* storage) const { return storages_.contains(storage); }

 private:
  struct Entry {
    uint64_t path;
    const void* object;
    int64_t bytes;
    Id parent;
    int32_t members;
  };

  struct Holding {
    const at::Tensor* tensor;
    Weight weight;
  };

  void weigh(Id id, const at::Tensor& tensor);

  Origins origins_;
  uint64_t sequence_;
  Id first_far_ = INT32_MAX;
  bool avoids_autograd_ = false;
  int64_t counted_allocations_ = 0;
  std::vector<Entry> entries_;
  std::unordered_map<Id, Holding> holdings_;
  std::unordered_set<const c10::StorageImpl*> storages_;
  std::unordered_set<const void*> nodes_;
};

}  // namespace wholebatch::watch
