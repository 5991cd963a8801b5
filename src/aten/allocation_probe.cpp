#include "aten/allocation_probe.h"

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>

namespace wholebatch {
namespace {

namespace profiler = torch::profiler::impl;

class Listener final : public profiler::ProfilerStateBase {
 public:
  Listener(c10::Device device, std::shared_ptr<std::atomic<int64_t>> peak)
      : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled)),
        device_(device),
        peak_(std::move(peak)) {}

  profiler::ActiveProfilerType profilerType() override {
    return profiler::ActiveProfilerType::NONE;
  }

  void reportMemoryUsage(void* /*address*/, int64_t change, size_t allocated, size_t /*reserved*/,
                         c10::Device device) override {
    if (device == device_ && change > 0) {
      *peak_ = std::max(peak_->load(), static_cast<int64_t>(allocated));
    }
  }

 private:
  c10::Device device_;
  std::shared_ptr<std::atomic<int64_t>> peak_;
};

}  // namespace

AllocationProbe::AllocationProbe(c10::Device device, std::shared_ptr<std::atomic<int64_t>> peak,
                                 bool hides_profiler) {
  if (hides_profiler ||
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE) == nullptr) {
    installed_ = std::make_shared<c10::DebugInfoGuard>(
        c10::DebugInfoKind::PROFILER_STATE, std::make_shared<Listener>(device, std::move(peak)));
  }
}

}  // namespace wholebatch
