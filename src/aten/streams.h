#pragma once

// An accelerator's streams, through the interface that needs no CUDA toolkit.

#include <c10/core/Stream.h>

namespace wholebatch {

/// The one on which this thread's kernels are queued.
c10::Stream current_stream(c10::Device device);
/// The one on which this thread copies to and from the host.
c10::Stream side_stream(c10::Device device);
/// What the driver knows the stream as.
void* native_handle(c10::Stream stream);

}  // namespace wholebatch
