#pragma once

// What the planner knows about each kind of device. It is a table and never a timing, so that a
// step gets the same plan on every run.

#include <cstdint>

namespace wholebatch::plan {

struct Device {
  /// Of matrix products, in at least single precision and in less.
  double flops_per_second = 0;
  double half_flops_per_second = 0;
  double memory_bytes_per_second = 0;
  double spill_bytes_per_second = 0;
  double seconds_per_call = 0;
  /// A micro-batch that takes no more than this stays in its caches. Zero if that is not sought.
  double cache_bytes = 0;
  /// Its allocator rounds sizes up to this, and sizes from `large_bytes` on to `large_alignment`.
  int64_t alignment = 1;
  int64_t large_bytes = INT64_MAX;
  int64_t large_alignment = 1;

  /// What its allocator takes for so many bytes.
  int64_t allocated(int64_t bytes) const;
};

/// By the code that a signature's result has.
const Device& device_of(int code);

}  // namespace wholebatch::plan
