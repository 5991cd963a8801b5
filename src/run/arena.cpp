#include "run/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes)
#endif

namespace wholebatch::run {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

char* map(char* at, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
  void* data = mmap(at, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return data == MAP_FAILED ? nullptr : static_cast<char*>(data);
}

void discard(char* data, size_t bytes) {
#ifdef __linux__
  madvise(data, bytes, MADV_DONTNEED);
#else
  map(data, bytes);  // Elsewhere that advice leaves the pages resident.
#endif
}

}  // namespace

char* Arena::allocate(size_t bytes) {
  auto best = holes_by_size_.lower_bound({bytes, nullptr});
  if (best == holes_by_size_.end()) {
    unmap_idle_regions();  // None of them is large enough.
    if (!reserve(std::max(bytes, region_)) && !reserve(bytes)) {
      return nullptr;
    }
    best = holes_by_size_.lower_bound({bytes, nullptr});
  }
  const auto [size, data] = *best;
  remove_hole(data, size);
  if (size > bytes) {
    add_hole(data + bytes, size - bytes);
  }
  auto& [start, region] = *std::prev(regions_.upper_bound(data));
  const auto offset = static_cast<size_t>(data - start);
  for (size_t chunk = offset / chunk_; chunk * chunk_ < offset + bytes; ++chunk) {
    resident_ += region.resident[chunk] ? 0 : static_cast<int64_t>(chunk_);
    region.resident[chunk] = true;
  }
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  used_ += static_cast<int64_t>(bytes);
  return data;
}

void Arena::free(char* data, size_t bytes) {
  ASAN_POISON_MEMORY_REGION(data, bytes);
  used_ -= static_cast<int64_t>(bytes);
  if (const auto next = holes_.find(data + bytes); next != holes_.end()) {
    bytes += next->second;
    remove_hole(next->first, next->second);
  }
  if (const auto next = holes_.lower_bound(data); next != holes_.begin()) {
    const auto [before, size] = *std::prev(next);
    if (before + size == data) {
      remove_hole(before, size);
      data = before;
      bytes += size;
    }
  }
  add_hole(data, bytes);
}

void Arena::release(int64_t keep) {
  for (auto hole = holes_.rbegin(); hole != holes_.rend() && idle_bytes() > keep; ++hole) {
    auto& [start, region] = *std::prev(regions_.upper_bound(hole->first));
    const auto offset = static_cast<size_t>(hole->first - start);
    const size_t first = (offset + chunk_ - 1) / chunk_;
    for (size_t end = (offset + hole->second) / chunk_; end > first && idle_bytes() > keep; --end) {
      if (region.resident[end - 1]) {
        discard(start + (end - 1) * chunk_, chunk_);
        region.resident[end - 1] = false;
        resident_ -= static_cast<int64_t>(chunk_);
      }
    }
  }
}

void Arena::unmap_idle_regions() {
  std::erase_if(regions_, [&](const auto& entry) {
    const auto& [start, region] = entry;
    const size_t bytes = region.resident.size() * chunk_;
    if (!holes_by_size_.contains({bytes, start})) {
      return false;
    }
    remove_hole(start, bytes);
    resident_ -= std::count(region.resident.begin(), region.resident.end(), true) *
                 static_cast<int64_t>(chunk_);
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    munmap(region.mapping, bytes + 2 * chunk_);
    return true;
  });
}

bool Arena::reserve(size_t bytes) {
  bytes = (bytes + chunk_ - 1) / chunk_ * chunk_;
  // The spare chunks align the region, and keep its holes from merging with another region's.
  size_t space = bytes + 2 * chunk_;
  char* mapping = map(nullptr, space);
  if (mapping == nullptr) {
    return false;
  }
  void* start = mapping;
  std::align(chunk_, bytes, start, space);
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, chunk_ >= kHugePage ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  regions_.emplace(static_cast<char*>(start), Region{mapping, std::vector<bool>(bytes / chunk_)});
  add_hole(static_cast<char*>(start), bytes);
  return true;
}

void Arena::add_hole(char* data, size_t bytes) {
  holes_.emplace(data, bytes);
  holes_by_size_.emplace(bytes, data);
}

void Arena::remove_hole(char* data, size_t bytes) {
  holes_.erase(data);
  holes_by_size_.erase({bytes, data});
}

}  // namespace wholebatch::run
