// CPU memory. The first block wraps PyTorch's allocator for good. A thread inside a block then
// allocates from a pool and is counted, kernel workspace included. Other threads pass through.

#include <pthread.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "aten/allocators.h"
#include "common/limits.h"
#include "run/arena.h"
#include "run/memory.h"
#include "run/uncounted.h"

namespace wholebatch::run {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kLarge = size_t{512} << 10;
/// Idle memory that is tolerated beyond the limit, since chunks that are partly used cannot go.
constexpr int64_t kSlack = int64_t{6} << 20;

/// How far the pool may outgrow the most that was in use, however large the budget. Fragmentation
/// beyond that costs page faults instead.
int64_t headroom(int64_t most_used) { return std::max(most_used / 32, int64_t{128} << 20); }

/// One block's account. Its allocations can outlive it.
struct Ledger {
  std::atomic<int64_t> used = 0;
  std::atomic<int64_t> peak = 0;
  std::atomic<int64_t> limit = INT64_MAX;
  std::atomic<bool> closed = false;

  std::mutex mutex;
  int entered = 0;
  std::function<bool()> idle_relief;
};

struct ThreadState {
  std::shared_ptr<Ledger> ledger;
  int enforcing = 0;
};

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

/// What will be in use with so many more bytes. Throws Overrun if that is refused.
int64_t admit(const ThreadState& thread, int64_t bytes) {
  Ledger& ledger = *thread.ledger;
  const auto is_over = [&] { return ledger.used + bytes > ledger.limit; };
  if (is_over() && (!Relief::ask() || is_over())) {
    if (thread.enforcing > 0) {
      throw Overrun(ledger.used + bytes);
    }
    const std::scoped_lock lock(ledger.mutex);
    if (ledger.entered == 0 && ledger.idle_relief && !Relief::exists()) {
      ledger.idle_relief();
    }
  }
  return ledger.used + bytes;
}

class Pool final : public c10::Allocator {
 public:
  /// Never destroyed, since tensors are freed until the process ends.
  static Pool& get() {
    static Pool& pool = *new Pool;
    return pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const ThreadState& thread = this_thread();
    if (!thread.ledger || thread.ledger->closed || bytes == 0 || bytes > size_t{INT64_MAX} / 2) {
      return fallback_->allocate(bytes);
    }
    Ledger& ledger = *thread.ledger;
    const size_t size = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    const int64_t needed = admit(thread, static_cast<int64_t>(size));
    const std::scoped_lock lock(mutex_);
    const int64_t idle = idle_bytes();
    char* data = arena_for(size).allocate(size);
    TORCH_CHECK_WITH(OutOfMemoryError, data != nullptr, "wholebatch: cannot allocate ", bytes,
                     " bytes");
    allocations_.emplace(data, Allocation{size, thread.ledger});
    ledger.used += static_cast<int64_t>(size);
    ledger.peak = std::max<int64_t>(ledger.peak, needed);
    const int64_t used = small_.used_bytes() + large_.used_bytes();
    most_used_ = std::max(most_used_, used);
    if (idle_bytes() > idle - static_cast<int64_t>(size)) {  // It touched new pages.
      release_locked(
          std::clamp<int64_t>(ledger.limit - needed, 0, most_used_ + headroom(most_used_) - used));
    }
    return {data, data, free, at::kCPU};
  }

  /// oneDNN frees its workspace through this, whichever allocator made it.
  c10::DeleterFnPtr raw_deleter() const override { return free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void release(int64_t keep) {
    const std::scoped_lock lock(mutex_);
    release_locked(keep);
  }

  void empty() {
    const std::scoped_lock lock(mutex_);
    for (Arena* arena : {&small_, &large_}) {
      arena->unmap_idle_regions();
      arena->release(0);
    }
    most_used_ = 0;
  }

  int64_t idle() {
    const std::scoped_lock lock(mutex_);
    return idle_bytes();
  }

 private:
  struct Allocation {
    size_t size;
    std::shared_ptr<Ledger> ledger;
  };

  Pool() : fallback_(&system_allocator()) {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] {
                     get().mutex_.unlock();
                     this_thread() = {};
                   });
    install_pool(*this);
  }

  static void free(void* data) {
    Pool& pool = get();
    std::unique_lock lock(pool.mutex_);
    if (const auto node = pool.allocations_.extract(data)) {
      const auto& [size, ledger] = node.mapped();
      pool.arena_for(size).free(static_cast<char*>(data), size);
      ledger->used -= static_cast<int64_t>(size);
    } else {
      lock.unlock();
      pool.fallback_->raw_deallocate(data);
    }
  }

  /// Small tensors often outlive their block, and would otherwise cut the large holes up.
  Arena& arena_for(size_t size) { return size < kLarge ? small_ : large_; }
  int64_t idle_bytes() const { return small_.idle_bytes() + large_.idle_bytes(); }

  void release_locked(int64_t keep) {
    if (idle_bytes() - kSlack > keep) {
      large_.release(keep + kSlack - small_.idle_bytes());
      small_.release(keep + kSlack - large_.idle_bytes());
    }
  }

  c10::Allocator* fallback_;
  std::mutex mutex_;
  Arena small_{size_t{64} << 10, size_t{64} << 20};
  Arena large_{size_t{2} << 20, size_t{4} << 30};
  std::unordered_map<void*, Allocation> allocations_;
  int64_t most_used_ = 0;
};

class HostMemory final : public Memory {
 public:
  HostMemory() {
    Pool::get();
    this_thread().ledger = ledger_;
  }

  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory() override { ledger_->closed = true; }

  at::Device device() const override { return at::kCPU; }
  int64_t free_bytes() const override { return free_host_bytes() + Pool::get().idle(); }
  int64_t used() const override { return ledger_->used; }
  int64_t take_peak() override { return ledger_->peak.exchange(used()); }

  void set_limit(int64_t bytes) override {
    if (ledger_->limit.exchange(bytes) == INT64_MAX) {
      Pool::get().release(bytes);  // What earlier blocks left counts against this one.
    }
  }

  void set_idle_relief(const std::function<bool()>& give_back) override {
    const std::scoped_lock lock(ledger_->mutex);
    ledger_->idle_relief = give_back;
  }

  void enter() override {
    count_entry(1);
    ThreadState& thread = this_thread();
    if (thread.enforcing++ == 0 && thread.ledger != ledger_) {
      displaced_ = std::exchange(thread.ledger, ledger_);  // One of autograd's threads.
    }
  }

  void leave() override {
    count_entry(-1);
    ThreadState& thread = this_thread();
    if (--thread.enforcing == 0 && displaced_) {
      thread.ledger = std::exchange(displaced_, std::nullopt).value();
    }
  }

  void check() override {
    if (used() > ledger_->limit) {
      throw Overrun(used());
    }
  }

 private:
  void count_entry(int change) {
    const std::scoped_lock lock(ledger_->mutex);
    ledger_->entered += change;
  }

  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
  std::optional<std::shared_ptr<Ledger>> displaced_;
};

}  // namespace

HeapCharge::HeapCharge(int64_t bytes) {
  if (bytes == 0) {
    return;
  }
  const ThreadState& thread = this_thread();
  if (!thread.ledger || thread.ledger->closed) {
    return;
  }
  Ledger& ledger = *thread.ledger;
  const int64_t needed = admit(thread, bytes);
  bytes_ = bytes;
  ledger.used += bytes;
  ledger.peak = std::max<int64_t>(ledger.peak, needed);
  Pool::get().release(std::max<int64_t>(ledger.limit - needed, 0));
}

HeapCharge::~HeapCharge() {
  if (bytes_ == 0) {
    return;
  }
  this_thread().ledger->used -= bytes_;
  return_freed_heap(bytes_);
}

Uncounted::Uncounted() : ledger_(std::move(this_thread().ledger)) {}

Uncounted::~Uncounted() { this_thread().ledger = std::static_pointer_cast<Ledger>(ledger_); }

void return_freed_heap([[maybe_unused]] int64_t bytes) {
#ifdef __GLIBC__
  // malloc keeps much of what is freed, and the pool is about to use that room again.
  if (bytes > kSlack / 2) {
    malloc_trim(0);
  }
#endif
}

std::unique_ptr<Memory> host_memory() { return std::make_unique<HostMemory>(); }

void release_host_pool() { Pool::get().empty(); }

}  // namespace wholebatch::run
