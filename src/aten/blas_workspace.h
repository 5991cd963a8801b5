#pragma once

// cuBLAS works in a buffer of up to 32 MiB from PyTorch's allocator. PyTorch 2.11 keeps one for
// each thread and stream, from the first product on. Later releases take one for each call.

#include <c10/core/Device.h>

#include <cstdint>

namespace wholebatch {

/// Has PyTorch take the buffer that it keeps for this thread and stream, if it keeps any.
void claim_blas_workspace(c10::Device device);
/// The bytes that a product takes for the time of its call.
int64_t blas_workspace(c10::Device device);

}  // namespace wholebatch
