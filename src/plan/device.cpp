#include "plan/device.h"

#include "ir/signature.h"

namespace wholebatch::plan {
namespace {

/// A few cores, and a fast disk.
constexpr Device kCpu{.flops_per_second = 100e9,
                      .half_flops_per_second = 100e9,
                      .memory_bytes_per_second = 10e9,
                      .spill_bytes_per_second = 3e9,
                      .seconds_per_call = 4e-6,
                      .cache_bytes = 16 << 20,
                      .alignment = 64};

/// What training steps reach on an H100, with pinned memory behind PCIe, under PyTorch's caching
/// allocator. Single precision lies between the rates with and without TF32.
constexpr Device kGpu{.flops_per_second = 100e12,
                      .half_flops_per_second = 400e12,
                      .memory_bytes_per_second = 2.5e12,
                      .spill_bytes_per_second = 25e9,
                      .seconds_per_call = 5e-6,
                      .alignment = 512,
                      .large_bytes = int64_t{10} << 20,
                      .large_alignment = int64_t{2} << 20};

}  // namespace

int64_t Device::allocated(int64_t bytes) const {
  const int64_t unit = bytes < large_bytes ? alignment : large_alignment;
  return (bytes + unit - 1) / unit * unit;
}

const Device& device_of(int code) { return ir::is_accelerator(code) ? kGpu : kCpu; }

}  // namespace wholebatch::plan
