#pragma once

// Carries out the rounds of one run of a plan. See Note [Spread].
//
// Note [Withdrawing]
// A process that has failed, or wants a smaller plan, cannot tell the others at once: they are
// waiting in a collective of the round. So it still joins each pending all-reduce, with zeros, up
// to the next packet, and sets that packet's first byte. All stop there, and hold a meeting.

#include <variant>

#include "dist/meetings.h"
#include "dist/rounds.h"
#include "plan/plan.h"
#include "run/exchange.h"

namespace wholebatch::dist {

/// Another process has withdrawn from the run.
struct Recalled : std::exception {};

class Courier final : public run::Exchange {
 public:
  using Wholes = run::Wholes;

  /// `device` is the computing one.
  Courier(const plan::Plan& plan, const Spread& spread, Meetings& meetings, at::Device device);

  void begin_round() override;
  bool adds_terms_to(plan::SlotId total) const override;
  /// Starts the all-reduce of each bucket that is complete.
  void note_reduced(plan::OpId op, Wholes& wholes) override;
  void finish_round(Wholes& wholes) override;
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
    Channel::Pending pending;
  };

  struct Delivery {
    size_t round = 0;
    std::variant<Bucket, const Packet*> load;
  };

  /// Before a round's collectives, helps the others until none needs a transfer any more.
  void await_others(size_t round);
  void add_buckets(size_t round);
  /// The bucket that is due in this round, or null.
  Bucket* next_bucket();
  bool travels_in_place(const Bucket& bucket) const;
  void send(Bucket& bucket, Wholes& wholes);
  void receive(Bucket& bucket, Wholes& wholes);

  void exchange(const Packet& packet, Wholes& wholes);
  void move_rows(const Packet::Part& part, int rank, const at::Tensor& bytes, Wholes& wholes);
  void merge(const Packet::Part& part, const at::Tensor& all, Wholes& wholes);

  TensorType type(plan::SlotId id) const;
  TensorType accumulator_type(plan::SlotId id, ir::Combiner combiner) const;

  const plan::Plan& plan_;
  const plan::Program& program_;
  const Spread& spread_;
  Meetings& meetings_;
  Channel& channel_;
  at::Device device_;
  std::vector<Round> rounds_;
  /// All collectives of the run, in order.
  std::vector<Delivery> deliveries_;
  /// For each total, the delivery that carries it, or kNone.
  std::vector<int32_t> carriers_;
  size_t round_ = 0;
  /// The first round for which `await_others` has work to do.
  size_t unawaited_ = SIZE_MAX;
  /// The first delivery of this round, and the first that has not been issued.
  size_t first_ = 0;
  size_t next_ = 0;
};

}  // namespace wholebatch::dist
