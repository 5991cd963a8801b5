#include "aten/blas_workspace.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "aten/allocation_probe.h"
#include "aten/internals.h"
#include "aten/streams.h"

namespace wholebatch {
namespace {

void multiply(c10::Device device) {
  const at::Tensor matrix = at::empty({8, 8}, at::device(device).dtype(at::kFloat));
  at::addmm(matrix[0], matrix.mm(matrix), matrix);  // With a bias, it goes to cuBLASLt.
}

int64_t peak_of(c10::Device device, c10::function_ref<void()> body) {
  const auto peak = std::make_shared<std::atomic<int64_t>>(0);
  const at::DisableRecordFunctionGuard hidden_from_profiler;
  const AllocationProbe probe(device, peak, /*hides_profiler=*/true);
  body();
  return *peak;
}

}  // namespace

void claim_blas_workspace(c10::Device device) {
  thread_local std::unordered_set<c10::Stream> claimed;
  if (device.is_cuda() && !claimed.contains(current_stream(device))) {
    const KernelScope scope;
    multiply(device);
    claimed.insert(current_stream(device));
  }
}

int64_t blas_workspace(c10::Device device) {
  if (!device.is_cuda()) {
    return 0;
  }
  static std::mutex mutex;
  static std::unordered_map<c10::Device, int64_t> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(device)) {
    const KernelScope scope;
    const int64_t during = peak_of(device, [&] { multiply(device); });
    const int64_t after = peak_of(device, [&] { at::empty({1}, at::device(device)); });
    known[device] = std::max<int64_t>(during - after, 0);
  }
  return known[device];
}

}  // namespace wholebatch
