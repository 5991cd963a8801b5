#include "watch/host_count.h"

#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

#include "aten/allocators.h"

namespace wholebatch::watch {
namespace {

/// See Note [CPU allocators].
class Counter final : public c10::Allocator {
 public:
  /// Never destroyed, since tensors are freed until the process ends.
  static Counter& get() {
    static Counter& counter = *new Counter;
    return counter;
  }

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr data = pool_or_system_allocator().allocate(bytes);
    if (users_ == 0 || !data || data.get() != data.get_context()) {
      return data;
    }
    const bool is_pooled = data.get_deleter() != system_allocator().raw_deleter();
    {
      const std::scoped_lock lock(mutex_);
      const Allocation allocation{static_cast<int64_t>(bytes), step_, is_pooled};
      allocations_[data.get()] = allocation;
      count(allocation, 1);
    }
    void* address = data.release_context();
    return {address, address, free, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void add_users(int count) { users_ += count; }

  void next_step() {
    const std::scoped_lock lock(mutex_);
    ++step_;
  }

  HostCount::Totals totals() {
    const std::scoped_lock lock(mutex_);
    return totals_;
  }

  bool includes(const void* data) {
    const std::scoped_lock lock(mutex_);
    return allocations_.count(data) > 0;
  }

 private:
  struct Allocation {
    int64_t bytes;
    int64_t step;
    bool is_pooled;
  };

  Counter() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] {
                     get().mutex_.unlock();
                     get().users_ = 0;
                   });
    install_counter(*this);
  }

  static void free(void* data) {
    Counter& counter = get();
    {
      const std::scoped_lock lock(counter.mutex_);
      if (const auto found = counter.allocations_.find(data); found != counter.allocations_.end()) {
        counter.count(found->second, -1);
        counter.allocations_.erase(found);
      }
    }
    pool_or_system_allocator().raw_deallocate(data);
  }

  void count(const Allocation& allocation, int sign) {
    totals_.bytes += sign * allocation.bytes;
    totals_.pooled_bytes += allocation.is_pooled ? sign * allocation.bytes : 0;
    totals_.allocations += sign;
    auto& cohort = cohorts_[allocation.step];
    cohort += sign;
    if (cohort == 0) {
      cohorts_.erase(allocation.step);
    }
    totals_.cohorts = std::ssize(cohorts_);
  }

  std::atomic<int> users_ = 0;
  std::mutex mutex_;
  int64_t step_ = 0;
  HostCount::Totals totals_;
  ska::flat_hash_map<const void*, Allocation> allocations_;
  /// The number of live allocations, by the step that made them.
  ska::flat_hash_map<int64_t, int64_t> cohorts_;
};

}  // namespace

HostCount::HostCount() : process_(getpid()) { Counter::get().add_users(1); }

HostCount::~HostCount() {
  if (process_ == getpid()) {
    Counter::get().add_users(-1);
  }
}

void HostCount::next_step() { Counter::get().next_step(); }
HostCount::Totals HostCount::totals() { return Counter::get().totals(); }
bool HostCount::includes(const void* data) { return Counter::get().includes(data); }

}  // namespace wholebatch::watch
