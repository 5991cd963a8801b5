#pragma once

// How the operator calls of a LibTorch program reach a scope. All that this takes of PyTorch's
// dispatcher is in route.cpp.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>

namespace wholebatch::scope {

class Receiver : public c10::DebugInfoBase {
 public:
  /// Takes one call from below autograd, and leaves its returns in place of its arguments. Calls
  /// that it makes itself go to the kernels.
  virtual void receive(const c10::OperatorHandle& op, torch::jit::Stack& stack) = 0;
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

/// While it lives, this thread's calls go to `receiver`.
class Route {
 public:
  explicit Route(std::shared_ptr<Receiver> receiver);

 private:
  c10::DebugInfoGuard receiver_;
  Routing routing_{true};
};

}  // namespace wholebatch::scope
