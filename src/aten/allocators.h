#pragma once

// PyTorch's allocators, as the engine and the leak finder share them.
//
// Note [CPU allocators]
// PyTorch has one CPU allocator, and two of ours wrap it: the engine's pool and the leak finder's
// counter. Each is installed at its first use and stays until the process ends. The counter must
// see the pool's allocations, so the order is fixed, whichever of them is installed first:
//
//   counter -> pool -> system allocator

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <cstdint>

namespace wholebatch {

/// The CPU allocator that PyTorch had before either of ours was installed.
c10::Allocator& system_allocator();
/// The pool if it is installed, and otherwise the system allocator.
c10::Allocator& pool_or_system_allocator();

/// `pool` must pass on to `system_allocator()` what it does not serve, or did not allocate.
void install_pool(c10::Allocator& pool);
/// `counter` must pass on all calls to `pool_or_system_allocator()`.
void install_counter(c10::Allocator& counter);

/// What the driver has free on the device, plus what the caching allocator holds unused.
int64_t free_accelerator_bytes(at::Device device);

}  // namespace wholebatch
