#pragma once

// A program is a graph with its cuts, in the form that is planned and run. Every passage from split
// to whole is an op of its own.

#include <map>
#include <memory>
#include <ranges>
#include <span>
#include <vector>

#include "passes/pipeline.h"

namespace wholebatch::plan {

using namespace ir;  // NOLINT(google-build-using-namespace)

using OpId = int32_t;
using SlotId = int32_t;
using AxisId = int32_t;

/// Lists that lie end to end, so that a long program takes few allocations.
class Lists {
 public:
  Lists() = default;
  /// For each of `count` keys, the indices of the lists in `lists` that hold it, in order.
  Lists(const Lists& lists, int32_t count);

  void open() { starts_.push_back(starts_.back()); }
  /// To the newest list.
  void append(int32_t item) {
    items_.push_back(item);
    ++starts_.back();
  }
  int32_t size() const { return static_cast<int32_t>(starts_.size()) - 1; }
  std::span<const int32_t> operator[](size_t index) const {
    return std::span(items_).subspan(starts_[index], starts_[index + 1] - starts_[index]);
  }

 private:
  std::vector<int32_t> starts_{0};
  std::vector<int32_t> items_;
};

// Note [Totals]
// A weight that is used T times gets T partial gradients, which autograd then adds up. Summing
// each over the batch on its own would hold T accumulators. So a tree of `linear` nodes over batch
// sums shares one: each term is added into it as it appears, in whichever sweep, and a Total op
// stands for the finished result. A plain batch sum is a total with one term. A chain of additions
// of whole values is one too, so that the gradients of a meta-batch's tasks need not wait for their
// turn.
struct Op {
  enum class Kind : uint8_t {
    Leaf,
    Compute,
    View,    ///< Never scheduled: it is made wherever it is used.
    Local,   ///< The same, but it computes. See Note [Local values].
    Gather,  ///< Joins the micro-batches of its operand into a whole.
    Term,    ///< Adds its whole operand into a total. See Note [Totals].
    Total,
    Output,  ///< See Signature::Kind::Output, and outside a body Note [Deliveries].
  };

  /// Null for a Leaf, a Gather, a Term and a Total.
  const Signature* signature = nullptr;
  /// Set for the ops that run in sweeps. Of a Gather's cut, only `rows` has a meaning.
  Cut cut;
  Sources sources = kNoSources;
  AxisId axis = kNone;
  SlotId first_result = 0;
  int32_t result_count = 0;
  Kind kind = Kind::Compute;
  /// It runs in a sweep and leaves a whole result that something needs.
  bool is_barrier = false;
};

/// A value of the program.
struct Slot {
  /// Its type is `signature->results[result]`.
  const Signature* signature = nullptr;
  /// Its size on the computing device, for all its rows. Zero for views and resident leaves.
  int64_t bytes = 0;
  Layout split;
  int32_t result = 0;
  OpId op = kNone;
  /// The slot whose memory it shows: the base of a view, or else itself.
  SlotId buffer = kNone;
  /// For a partial result or a Term, the total that it is combined into.
  SlotId total = kNone;
  bool is_root = false;
  bool is_spilled = false;
  /// It comes from the batch, unlike a weight or a copy of one.
  bool is_data = false;
  /// A later sweep may read it from store.
  bool can_store = true;

  const Signature::Result& type() const { return signature->results[result]; }
  /// For a total, the size of its accumulator.
  int64_t accumulator_bytes() const;
};

/// The ops that are joined by split values. They are cut into the same rows, and only they can
/// share a sweep.
struct Axis {
  /// Its first split value, by which reports name it.
  SlotId example = kNone;
  bool is_batch = false;
  /// See Note [Halos].
  bool slides = false;
};

/// An operand of which only the shape is read. Its type is `signature->results[result]`.
struct Stub {
  const Signature* signature = nullptr;
  int32_t result = 0;
};

// Note [Deliveries]
// With `atomic=False`, a root that is the new content of existing memory need not wait for the end.
// An Output op writes it there, and its slot is free. That destroys the leaves that show the same
// memory, so the op comes after the last step that reads one, recomputation included.
struct Delivery {
  /// Among the graph's roots.
  int32_t root = 0;
  /// By their sources.
  std::vector<NodeId> overwritten;
};

struct Program {
  std::vector<Op> ops;  ///< In an order that respects dependencies.
  std::vector<Slot> slots;
  /// Those of the graph that are not delivered.
  std::vector<SlotId> roots;
  std::vector<Axis> axes;
  /// For each op: one slot for each operand of the signature, or kNone where only the shape is
  /// read.
  Lists operands;
  /// For each op but views and Local ones: the distinct buffers behind its operands, and behind its
  /// local operands, on which it depends.
  Lists inputs;
  /// For each slot: the ops that have it among their inputs.
  Lists readers;
  /// For the Output op of each delivery, the leaves that it overwrites.
  std::map<OpId, std::vector<SlotId>> overwritten;
  /// By an op and the index of the operand.
  std::map<std::pair<OpId, size_t>, Stub> stubs;
  int device = 0;               ///< The device whose memory is budgeted.
  bool must_cut_alike = false;  ///< See Note [Ties].
  /// Copies to and from the host run beside the kernels. See Note [Transfers].
  bool overlaps = false;
  std::vector<std::shared_ptr<const Signature>> signatures;

  auto op_ids() const { return std::views::iota(0, static_cast<OpId>(ops.size())); }
  auto slot_ids() const { return std::views::iota(0, static_cast<SlotId>(slots.size())); }
  auto results(OpId id) const {
    return std::views::iota(ops[id].first_result, ops[id].first_result + ops[id].result_count);
  }
  const Op& producer(SlotId id) const { return ops[slots[id].op]; }
  bool is_local(SlotId id) const {
    return id != kNone && producer(slots[id].buffer).kind == Op::Kind::Local;
  }

  /// A Local op that a reader runs first, and the local slots that are of no more use after it.
  struct LocalStep {
    OpId op = kNone;
    std::vector<SlotId> dying;
  };
  /// In order. What the reader itself takes dies in none of them.
  std::vector<LocalStep> local_steps(OpId reader) const;
};

struct ProgramOptions {
  int device = 0;
  /// If not, whole values are added up in the order in which the step adds them.
  bool shares_totals = true;
  /// See Note [Local values].
  bool has_locals = false;
  /// In the order of their roots.
  std::span<const Delivery> deliveries;
};

Program make_program(const passes::CutGraph& graph, const ProgramOptions& options);

}  // namespace wholebatch::plan
