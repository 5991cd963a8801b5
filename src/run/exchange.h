#pragma once

// What the executor must know of other processes that run the same plan on other rows. See
// Note [Spread].

#include "plan/program.h"
#include "run/total.h"

namespace wholebatch::run {

/// The executor's whole values.
class Wholes {
 public:
  Wholes() = default;
  Wholes(const Wholes&) = delete;
  Wholes& operator=(const Wholes&) = delete;
  virtual ~Wholes() = default;

  virtual Total& total(plan::SlotId id) = 0;
  /// The result of a Gather. It is allocated if it does not exist yet.
  virtual const at::Tensor& gathered(plan::SlotId id) = 0;
};

class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  /// Called at the start of each sweep.
  virtual void begin_round() = 0;
  /// Whether this process adds a whole term to the total now. One does, before the total travels.
  virtual bool adds_terms_to(plan::SlotId total) const = 0;
  /// Called for each Reduce step of a sweep's last micro-batch.
  virtual void note_reduced(plan::OpId op, Wholes& wholes) = 0;
  /// Called at the end of each sweep. Its whole results are then the same on all processes.
  virtual void finish_round(Wholes& wholes) = 0;
};

/// Runs the remote ops. See Note [Shards].
class Remote {
 public:
  Remote() = default;
  Remote(const Remote&) = delete;
  Remote& operator=(const Remote&) = delete;
  virtual ~Remote() = default;

  /// Fills a whole weight from the shards, or adds a whole gradient to them.
  virtual void transfer(int64_t ticket, const at::Tensor& whole) = 0;
};

}  // namespace wholebatch::run
