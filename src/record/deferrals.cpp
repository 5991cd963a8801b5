#include "record/deferrals.h"

#include <algorithm>

namespace wholebatch::record {

void Deferrals::add(const c10::Storage& storage) {
  forget_dead();
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  if (entries_.emplace(id_of(storage), Entry{WeakStorage(storage), bytes}).second) {
    loose_.push_back(id_of(storage));
    bytes_ += bytes;
    most_bytes_ = std::max(most_bytes_, bytes_);
  }
}

bool Deferrals::contains(const c10::Storage& storage) const {
  const auto found = entries_.find(id_of(storage));
  return found != entries_.end() && !found->second.is_written;
}

void Deferrals::hold(const c10::Storage& storage, bool is_written) {
  if (const auto found = entries_.find(id_of(storage)); found != entries_.end()) {
    found->second.is_held = true;
    found->second.is_written |= is_written;
  }
}

void Deferrals::forget_dead() {
  std::erase_if(loose_, [&](StorageId id) {
    const Entry& entry = entries_.at(id);
    if (entry.is_held || !entry.storage.expired()) {
      return entry.is_held;
    }
    bytes_ -= entry.bytes;
    entries_.erase(id);
    return true;
  });
}

}  // namespace wholebatch::record
