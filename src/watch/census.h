#pragma once

// A census: which objects hold how much memory, at one moment.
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
#include "aten/storage.h"
#include "watch/counts.h"
#include "watch/tracer.h"

namespace wholebatch::watch {

enum class Held : uint8_t {
  HostBytes,
  DeviceBytes,
  ForeignBytes,  ///< The part of `HostBytes` that `HostCount` does not include.
  ObjectBytes,   ///< The front end's own objects.
  Tensors,
  // These two counts exclude what the last step made, since that depends on its batch.
  Storages,
  Nodes,
  End,
};

using Weight = Counts<Held>;

/// An object, named by the hash of its path, that leads to tensors or to a few KiB of objects.
struct Holder {
  static constexpr int32_t kRoot = -1;

  uint64_t path;
  int32_t parent;
  /// How many objects it refers to.
  int32_t members;
  /// Its path starts at a library's globals or frames, and not at a variable of the user's.
  bool is_far;
  /// Includes all holders below it.
  Weight weight;
  std::optional<HistoryEdge> history;
  // Both pointers are valid only until the user's code runs again. `object` is null for a `.grad`.
  const void* object;
  const at::Tensor* tensor;
};

struct Census {
  const Holder* find(uint64_t path) const;

  /// Parents come first.
  std::vector<Holder> holders;
  std::unordered_map<uint64_t, int32_t> by_path;
  Weight total;
  /// The number of storages reached that the allocation gauges also count.
  int64_t counted_allocations = 0;
};

class CensusTaker {
 public:
  using Id = int32_t;

  /// `sequence` is the sequence number of the last step's first autograd node.
  CensusTaker(Origins origins, uint64_t sequence)
      : origins_(std::move(origins)), sequence_(sequence) {}

  /// Adds a child of `parent`. `label` must differ among siblings and stay the same between
  /// censuses, as a key or an index does.
  Id add(Id parent, uint64_t label, const void* object);
  void add_bytes(Id id, int64_t bytes) { entries_[id].bytes += bytes; }
  void add_member(Id id) { ++entries_[id].members; }
  void add_tensor(Id id, const at::Tensor& tensor);
  /// From now on, no `.grad` and no `grad_fn` is read.
  void avoid_autograd() { avoids_autograd_ = true; }
  /// Sets `Holder::is_far` on all that is added from now on.
  void leave_users_variables() { first_far_ = size(); }

  Id size() const { return static_cast<Id>(entries_.size()); }
  const void* object(Id id) const { return entries_[id].object; }

  Census finish();

  const Origins& origins() const { return origins_; }
  bool has_reached(StorageId storage) const { return storages_.contains(storage); }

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
  std::unordered_set<StorageId> storages_;
  std::unordered_set<const void*> nodes_;
};

}  // namespace wholebatch::watch
