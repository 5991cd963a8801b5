#pragma once

// What the parts of the mock share. See docs/gpu.md.

#include <cstdint>

namespace mock {

/// In the order of `Counts` in cuda_mock.py.
enum class Counter : uint8_t {
  Launches,
  Waits,
  BytesToDevice,
  BytesToHost,
  BytesOnSideStreams,
  RefusedAllocations,
  Modules,
  Count,
};

/// Returns zero, which all of NVIDIA's libraries take for success.
int add(Counter counter, int64_t amount = 1);

/// An environment variable, read at each use so that a test can change it.
int64_t setting(const char* name, int64_t otherwise);

/// A distinct address, to stand for a handle.
void* new_handle();

}  // namespace mock
