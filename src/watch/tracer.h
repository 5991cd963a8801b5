#pragma once

// Notes which line of the program made each storage, and which shapes occur.

#include <c10/core/Storage.h>

#include <cstdint>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "aten/storage.h"

namespace wholebatch::watch {

/// The user's line that this thread is running, or nothing. It is called on any thread, and must
/// work for as long as the process lives.
using Locate = std::string (*)();

/// Where a storage came from.
struct Origin {
  /// The line that made it, or that last gave it autograd history.
  std::string where;
  int64_t bytes = 0;
  at::Device device = at::kCPU;
  /// It was made in the step that has just ended.
  bool is_fresh = true;
  /// It is a `.grad` from `backward(create_graph=True)`.
  bool is_grad_with_graph = false;
};

using Origins = std::unordered_map<StorageId, Origin>;

/// Observes the operators of all threads and devices, as the profiler does, at a cost of some
/// microseconds each. It keeps no tensor alive.
class Tracer {
 public:
  explicit Tracer(Locate locate) : locate_(locate) {}
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer() { stop(); }

  /// Traces the step that starts now, or not.
  void begin_step(bool is_traced);
  /// Returns whether the step was traced and had no new shapes. Kernels keep caches by shape, so
  /// native growth is evidence of a leak only in such steps.
  bool end_step();
  /// Whether a traced step other than the first had new shapes.
  bool saw_shapes_vary() const { return novel_steps_ > 1; }

  /// The sizes of all dimensions of the tensors that traced operators returned.
  std::set<int64_t> sizes() const;

  /// The origins of the storages that were made in traced steps and are still alive.
  Origins origins();

 private:
  friend class Observer;

  struct Entry {
    /// Keeps the address from being used again.
    WeakStorage storage;
    Origin origin;
    int64_t step;
  };

  void stop();
  void drop_expired();

  Locate locate_;
  bool is_on_ = false;
  int64_t novel_steps_ = 0;
  // The observer's mutex guards the rest.
  int64_t step_ = 0;
  bool saw_new_shape_ = false;
  std::unordered_set<size_t> shapes_;
  std::set<int64_t> sizes_;
  std::unordered_map<StorageId, Entry> entries_;
  size_t next_sweep_ = 0;
};

}  // namespace wholebatch::watch
