#pragma once

// Note [Shards]
// A sharded weight is a node with no operands, which the planner may run, drop and run again. Its
// gradient ends in a node that adds it to sums on the processes that have the shards. Both kinds
// are remote. Each process has its own graph and its own plan, so they come to such nodes at
// different times, and not equally often. A remote node therefore waits for no like one. It names
// a ticket at a meeting, and all who attend, for whatever reason, send or take their part.
//
// A ticket stands for a shard as it was when the node was recorded, or for a sum. Processes issue
// tickets in the order of the program, so the numbers agree. Nothing depends on timing: which
// transfers share a meeting follows from the plans, and so does the order of each sum.

#include <deque>

#include "dist/meetings.h"
#include "dist/sharding.h"
#include "record/trace.h"
#include "run/exchange.h"

namespace wholebatch::dist {

class Shards final : public run::Remote {
 public:
  using Values = std::vector<ir::ValueId>;

  Shards(Meetings& meetings, record::Trace& trace);

  /// Records the whole weight. `shard` is an input, or kNone if this process's is empty.
  ir::ValueId unshard(const Sharding& sharding, ir::ValueId shard, const std::string& name);
  /// Has the processes' gradients added to `sum`, this one's shard. Ours is `gradient`, and the
  /// result is the node that sends it, or kNone for none. If they are `replicas`, only ours is.
  ir::ValueId reshard(const Sharding& sharding, const at::Tensor& sum, ir::ValueId gradient,
                      bool are_replicas, const std::string& name);
  /// Returns when all processes have sent their gradients. `reachable` tells which values this one
  /// may yet compute.
  void finish_sums(const std::vector<bool>& reachable);

  void transfer(int64_t ticket, const at::Tensor& whole) override;

  /// Whether a weight has been recorded since gradients were last sent.
  bool is_in_pass() const { return !tickets_.empty() && !tickets_.back().is_sum; }
  /// The inputs that other processes may yet ask for.
  Values offered() const;
  void renumber(const Values& renumbered);

 private:
  struct Ticket {
    Sharding sharding;
    bool is_sum = false;
    /// Of a weight: this process's shard, and the whole.
    ir::ValueId shard = ir::kNone;
    ir::ValueId whole = ir::kNone;
    at::Tensor sum;
    bool are_replicas = false;
    /// A run that is repeated must not add it again.
    bool was_sent = false;
  };

  /// What goes to each rank, or comes from it. Undefined for nothing.
  using Portions = std::vector<at::Tensor>;

  int64_t issue(Ticket ticket, const std::string& name);
  Ticket& at(int64_t ticket) { return tickets_.at(ticket - first_); }
  void serve(std::span<const int64_t> tickets);
  void serve_weights(std::span<Ticket* const> wanted);
  void serve_sums(std::span<Ticket* const> wanted);
  /// Sends `sent`, each in the dtype of its `as`, and returns what arrives for `expected`.
  Portions exchange(const Portions& sent, std::span<Ticket* const> sent_as,
                    const Portions& expected, std::span<Ticket* const> expected_as);

  Meetings& meetings_;
  record::Trace& trace_;
  int rank_;
  int size_;
  /// From the number `first_` on.
  std::deque<Ticket> tickets_;
  int64_t first_ = 0;
  /// Of the transfer that this process has asked for.
  const at::Tensor* whole_ = nullptr;
  /// Room for a portion to each other process, and from each.
  at::Tensor outgoing_;
  at::Tensor incoming_;
  /// What went wrong while the others were waiting in a collective.
  std::exception_ptr failure_;
};

}  // namespace wholebatch::dist
