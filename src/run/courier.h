#pragma once

// Carries out the rounds of one run of a plan. See Note [Spread].
//
// Note [Withdrawing]
// The others cannot be told at any moment that a process has failed, or wants a smaller plan: they
// are waiting in a collective of the round. So it goes on with empty hands, through the buckets
// that are due, up to the next packet, whose first byte it sets. There all stop, and hold a
// meeting.

#include <variant>

#include "dist/channel.h"
#include "plan/plan.h"
#include "run/total.h"

namespace wholebatch::run {

/// Another process has withdrawn from the run.
struct Recalled : std::exception {};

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

class Courier {
 public:
  /// `device` is the computing one.
  Courier(const plan::Plan& plan, const plan::Spread& spread, dist::Channel& channel,
          at::Device device);

  /// Whether this process adds a whole term to the total now. One does, before the total travels.
  bool adds_terms_to(plan::SlotId total) const;
  /// Call for each Reduce step of a sweep's last micro-batch. Full buckets set off at once.
  void note_reduced(plan::OpId op, Wholes& wholes);
  /// Call at the end of each sweep. Its whole results are then the same on all processes.
  void finish_round(Wholes& wholes);
  /// Call if the run fails for any reason but `Recalled`. See Note [Withdrawing].
  void withdraw() noexcept;

 private:
  struct Bucket {
    Element element;
    std::vector<plan::SlotId> totals;
    int64_t bytes = 0;
    /// How many terms the last micro-batch has yet to add.
    int64_t missing = 0;
    at::Tensor flat;
    dist::Channel::Pending pending;
  };

  struct Delivery {
    size_t round = 0;
    std::variant<Bucket, const plan::Packet*> load;
  };

  void add_buckets(size_t round);
  /// The bucket that is due in this round, or null.
  Bucket* next_bucket();
  bool travels_in_place(const Bucket& bucket) const;
  void send(Bucket& bucket, Wholes& wholes);
  void receive(Bucket& bucket, Wholes& wholes);

  void exchange(const plan::Packet& packet, Wholes& wholes);
  void move_rows(const plan::Packet::Part& part, int rank, const at::Tensor& bytes, Wholes& wholes);
  void merge(const plan::Packet::Part& part, const at::Tensor& all, Wholes& wholes);

  TensorType type(plan::SlotId id) const;
  TensorType accumulator_type(plan::SlotId id, ir::Combiner combiner) const;

  const plan::Plan& plan_;
  const plan::Program& program_;
  const plan::Spread& spread_;
  dist::Channel& channel_;
  at::Device device_;
  /// All collectives of the run, in order.
  std::vector<Delivery> deliveries_;
  /// For each total, the delivery that carries it, or kNone.
  std::vector<int32_t> carriers_;
  size_t round_ = 0;
  /// The first delivery of this round, and the first that has not been issued.
  size_t first_ = 0;
  size_t next_ = 0;
};

}  // namespace wholebatch::run
