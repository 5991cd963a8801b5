#pragma once

#include <functional>
#include <string>

namespace wholebatch {

/// What a block needs from the language that it serves.
class Frontend {
 public:
  Frontend() = default;
  Frontend(const Frontend&) = delete;
  Frontend& operator=(const Frontend&) = delete;
  virtual ~Frontend() = default;

  /// Runs `body` so that its ATen calls reach `Block::dispatch` again.
  virtual void intercept(const std::function<void()>& body) = 0;
  /// Runs `body`, which is long and calls nothing but `poll`, while other threads go on.
  virtual void run_unlocked(const std::function<void()>& body) = 0;
  /// Throws if the user wants to stop. The first is called often, and need not look every time.
  virtual void poll() = 0;
  virtual void poll_now() = 0;
  /// In a handler, throws the current exception again if it is the user's wish to stop.
  virtual void rethrow_interrupt() = 0;
  /// The user's current file and line.
  virtual std::string where() = 0;
  virtual void warn(const std::string& message) = 0;
  /// Whether it calls `Block::expose` whenever the user takes a tensor's pointer.
  virtual bool sees_pointers() const { return true; }
};

}  // namespace wholebatch
