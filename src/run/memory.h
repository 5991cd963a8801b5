#pragma once

// All that the engine knows about a device's memory.

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

namespace wholebatch::run {

/// Tells whether an exception was caused by an Overrun on this thread. One that passes through a
/// kernel in Python or TorchScript comes back as another type. Only the innermost watch sees it.
class OverrunWatch {
 public:
  OverrunWatch() : outer_(std::exchange(innermost_, this)) {}
  OverrunWatch(const OverrunWatch&) = delete;
  OverrunWatch& operator=(const OverrunWatch&) = delete;
  ~OverrunWatch() { innermost_ = outer_; }

  /// What the latest overrun needed, if there was one.
  std::optional<int64_t> needed() const { return needed_; }

  static void note(int64_t needed) {
    if (innermost_ != nullptr) {
      innermost_->needed_ = needed;
    }
  }

 private:
  static inline thread_local OverrunWatch* innermost_ = nullptr;

  OverrunWatch* outer_;
  mutable std::optional<int64_t> needed_;
};

/// An allocation was refused, or found afterwards, because it goes over the limit.
class Overrun : public std::runtime_error {
 public:
  explicit Overrun(int64_t needed)
      : std::runtime_error("wholebatch: over the budget"), needed_(needed) {
    OverrunWatch::note(needed);
  }

  /// What would have been in use.
  int64_t needed() const { return needed_; }

 private:
  int64_t needed_;
};

/// While it is this thread's innermost, an overrun first has it give memory back, if it can.
class Relief {
 public:
  /// `give_back` returns whether it had any. It may be empty.
  explicit Relief(std::function<bool()> give_back = {})
      : give_back_(std::move(give_back)), outer_(std::exchange(innermost_, this)) {}
  Relief(const Relief&) = delete;
  Relief& operator=(const Relief&) = delete;
  ~Relief() { innermost_ = outer_; }

  static bool exists() { return innermost_ != nullptr; }
  static bool ask() {
    return innermost_ != nullptr && innermost_->give_back_ && innermost_->give_back_();
  }

 private:
  static inline thread_local Relief* innermost_ = nullptr;

  std::function<bool()> give_back_;
  Relief* outer_;
};

/// Counts bytes from the moment it is made.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  virtual at::Device device() const = 0;
  /// What could be allocated now.
  virtual int64_t free_bytes() const = 0;
  virtual int64_t used() const = 0;
  /// The most that was in use since the last call.
  virtual int64_t take_peak() = 0;
  virtual void set_limit(int64_t bytes) = 0;

  /// Between these, allocations of the calling thread that go over the limit throw Overrun. Where
  /// the device's allocator cannot be made to refuse, `check` throws it after the fact.
  virtual void enter() = 0;
  virtual void leave() = 0;
  virtual void check() = 0;
  /// What has been given back by now will not fail the next `check`. It still counts in the peak.
  virtual void excuse_workspace() {}
  /// As a Relief, for allocations that are counted and cannot be refused, such as `torch.tensor`'s.
  /// It is called only while no thread has entered. An empty function ends that.
  virtual void set_idle_relief(const std::function<bool()>& /*give_back*/) {}
};

class Enforcement {
 public:
  explicit Enforcement(Memory& memory) : memory_(memory) { memory_.enter(); }
  Enforcement(const Enforcement&) = delete;
  Enforcement& operator=(const Enforcement&) = delete;
  ~Enforcement() { memory_.leave(); }

 private:
  Memory& memory_;
};

/// Counts what a kernel takes from malloc as the calling thread's host memory, while this lives.
class HeapCharge {
 public:
  /// Throws Overrun where an allocation of this size would.
  explicit HeapCharge(int64_t bytes);
  HeapCharge(const HeapCharge&) = delete;
  HeapCharge& operator=(const HeapCharge&) = delete;
  ~HeapCharge();

 private:
  int64_t bytes_ = 0;
};

/// The CPU tensors that the calling thread allocates, which come from a pool while this lives.
std::unique_ptr<Memory> host_memory();
/// Returns the pool's idle memory to the operating system.
void release_host_pool();
/// Call after `bytes` were freed. If they are many, malloc is made to give them back.
void return_freed_heap(int64_t bytes);

/// The tensors of an accelerator, as its caching allocator counts them.
std::unique_ptr<Memory> accelerator_memory(at::Device device);
bool is_supported(at::Device device);

}  // namespace wholebatch::run
