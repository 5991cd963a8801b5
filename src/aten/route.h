#pragma once

// How the operator calls of a LibTorch program reach a scope. See Note [The Fake key].

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <memory>
#include <optional>
#include <thread>

namespace wholebatch {

class Receiver : public c10::DebugInfoBase {
 public:
  /// Takes one call from below autograd, and leaves its returns in place of its arguments. Calls
  /// that it makes itself go to the kernels.
  virtual void receive(const c10::OperatorHandle& op, torch::jit::Stack& stack) = 0;

  /// Whether its Route lives. A thread can still refer to it after that.
  bool is_connected() const { return is_connected_; }

 private:
  friend class Route;

  std::atomic<bool> is_connected_ = false;
};

/// The receiver that this thread works for, or null. Autograd's threads inherit it.
Receiver* current_receiver();

/// While it lives, this thread's calls do or do not go to the current receiver.
class Routing {
 public:
  explicit Routing(bool is_on);
  Routing(const Routing&) = delete;
  Routing& operator=(const Routing&) = delete;
  ~Routing();

 private:
  bool was_on_;
};

/// While it lives, this thread's calls go to `receiver`. It may be destroyed on any thread.
class Route {
 public:
  explicit Route(std::shared_ptr<Receiver> receiver);
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  ~Route();

 private:
  std::shared_ptr<Receiver> receiver_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::optional<c10::DebugInfoGuard> slot_;
  std::optional<Routing> routing_;
};

}  // namespace wholebatch
