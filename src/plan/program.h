#pragma once

// A program is a subgraph in the form that is planned and run. It has its own numbering, so equal
// steps give equal programs, and every passage from split to whole is an op of its own.

#include <memory>
#include <span>
#include <vector>

#include "plan/propagate.h"

namespace wholebatch::plan {

using OpId = int32_t;
using SlotId = int32_t;

// Note [Totals]
// A weight that is used T times gets T partial gradients, which autograd then adds up. Summing
// each over the batch on its own would hold T accumulators. So a tree of `linear` nodes over batch
// sums shares one: each term is added into it as it appears, in whichever sweep, and a Total op
// stands for the finished result. A plain batch sum is a total with one term. A chain of additions
// of whole values is one too, so that the gradients of a meta-batch's tasks need not wait for their
// turn.
struct Op {
  enum class Kind : uint8_t {
    Leaf,     ///< A known value. `source` indexes the subgraph's leaves.
    Compute,  ///< `source` indexes the subgraph's nodes.
    View,     ///< Never scheduled: it is made wherever it is used.
    Gather,   ///< Joins the micro-batches of its operand into a whole.
    Term,     ///< Adds its whole operand into a total. See Note [Totals].
    Total,
  };

  Kind kind = Kind::Compute;
  int32_t source = kNone;
  const Signature* signature = nullptr;
  /// Set for the ops that run in sweeps. Of a Gather's cut, only `rows` has a meaning.
  Cut cut;
  /// One for each operand of the signature, or kNone where only the shape is read.
  std::vector<SlotId> operands;
  /// The distinct buffers behind the operands: what the op depends on.
  std::vector<SlotId> inputs;
  SlotId first_result = 0;
  int32_t result_count = 0;
};

/// A value of the program.
struct Slot {
  OpId op = kNone;
  /// Its type is `signature->results[result]`.
  const Signature* signature = nullptr;
  int32_t result = 0;
  /// Its size on the computing device, for all its rows. Zero for views and resident leaves.
  int64_t bytes = 0;
  Layout split;
  /// The rows of a split slot that other processes have. See Note [Spread].
  int32_t absent_rows = 0;
  /// The slot whose memory it shows: the base of a view, or else itself.
  SlotId buffer = kNone;
  /// For a partial result or a Term, the total that it is combined into.
  SlotId total = kNone;
  /// For a total, the size of its accumulator.
  int64_t accumulator_bytes = 0;
  bool is_root = false;
  bool is_spilled = false;
  /// The ops that have it among their inputs, in order.
  std::vector<OpId> readers;

  const Signature::Result& type() const { return signature->results[result]; }
  /// Where the batch lies in a tensor of this process's rows.
  Layout own_layout() const { return {split.dim, split.rows - absent_rows, split.inner}; }
};

struct Program {
  std::vector<Op> ops;  ///< In an order that respects dependencies.
  std::vector<Slot> slots;
  std::vector<SlotId> roots;
  int device = 0;         ///< The device whose memory is budgeted.
  bool has_ties = false;  ///< See Note [Ties].
  std::vector<std::shared_ptr<const Signature>> signatures;

  auto results(OpId id) const {
    return std::span(slots).subspan(ops[id].first_result, ops[id].result_count);
  }
  /// Whether the op runs in a sweep and leaves a whole result that something needs.
  bool is_barrier(OpId id) const;
};

/// With `split` false, every op runs on the whole batch.
Program make_program(const Subgraph& subgraph, std::span<const ValueId> roots, int device,
                     bool split);

}  // namespace wholebatch::plan
