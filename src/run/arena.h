#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

namespace wholebatch::run {

/// A best-fit allocator over reserved address space. Freed memory stays resident, so that using it
/// again takes no page fault, until `release` hands it back. Fragmentation therefore costs address
/// space and page faults, and never the budget. Not thread-safe.
class Arena {
 public:
  /// Memory is counted and released in chunks of `chunk` bytes.
  Arena(size_t chunk, size_t region) : chunk_(chunk), region_(region) {}

  /// Null if the system has no more address space.
  char* allocate(size_t bytes);
  void free(char* data, size_t bytes);

  int64_t used_bytes() const { return used_; }
  /// Resident bytes that no allocation uses.
  int64_t idle_bytes() const { return resident_ - used_; }
  /// Hands back idle chunks, highest first, until no more than `keep` idle bytes remain or no
  /// chunk is wholly idle.
  void release(int64_t keep);
  /// Hands back the address space of the regions that are wholly idle.
  void unmap_idle_regions();

 private:
  struct Region {
    char* mapping;
    /// For each chunk.
    std::vector<bool> resident;
  };

  bool reserve(size_t bytes);
  void add_hole(char* data, size_t bytes);
  void remove_hole(char* data, size_t bytes);

  size_t chunk_;
  size_t region_;
  /// By their aligned starts.
  std::map<char*, Region> regions_;
  std::map<char*, size_t> holes_;
  std::set<std::pair<size_t, char*>> holes_by_size_;
  int64_t resident_ = 0;
  int64_t used_ = 0;
};

}  // namespace wholebatch::run
