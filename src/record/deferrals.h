#pragma once

#include <unordered_map>
#include <vector>

#include "aten/storage.h"

namespace wholebatch::record {

/// The placeholders that would be real tensors under a larger budget, and the memory that those
/// would take. See Note [Overdraft].
class Deferrals {
 public:
  void add(const c10::Storage& storage);
  bool contains(const c10::Storage& storage) const;
  /// For an operand of a call that is recorded under any budget. The graph would hold its data to
  /// the end. If the call writes it, it would be pending from here on.
  void hold(const c10::Storage& storage, bool is_written);

  int64_t most_bytes() const { return most_bytes_; }

 private:
  struct Entry {
    WeakStorage storage;
    int64_t bytes = 0;
    bool is_held = false;
    bool is_written = false;
  };

  void forget_dead();

  std::unordered_map<StorageId, Entry> entries_;
  /// Those that may yet be freed.
  std::vector<StorageId> loose_;
  int64_t bytes_ = 0;
  int64_t most_bytes_ = 0;
};

}  // namespace wholebatch::record
