#pragma once

// The choice of cuts: along which factor each node runs in pieces.

#include <string>
#include <vector>

#include "ir/text.h"
#include "passes/track.h"

namespace wholebatch::passes {

class Cuts {
 public:
  /// Nothing is cut. The graph must outlive its cuts.
  explicit Cuts(const Graph& graph);

  const Graph& graph() const { return *graph_; }
  Cut cut(NodeId id) const { return nodes_[id].cut; }
  /// Whether the node's cut comes from the batch that the user has marked.
  bool is_batch(NodeId id) const { return nodes_[id].is_batch; }
  /// See `find_weight_copies`.
  bool copies_weights(NodeId id) const { return copies_weights_[id]; }
  /// Empty for a whole value.
  Layout split(ValueId id) const;
  /// Whether the node gets its operand a micro-batch at a time, as that is computed.
  bool takes_piece(NodeId id, size_t operand) const;
  /// Whether a sweep may read the split value from an earlier one.
  bool can_store(ValueId id) const { return !graph_->type(id).opaque && !is_tied_[id]; }

  /// Cuts along the axis of the graph's marks, which is the user's batch if `is_batch`.
  void follow_marks(bool slides, bool is_batch);
  /// Cuts the whole nodes that make these values, and those around them, along another axis.
  void add_axis(std::span<const ValueId> values, Layout layout);
  /// Where a value is only gathered, gathers what it is made from instead, if that is smaller.
  /// That goes for views in any case, and with `computing` for nodes that do work too.
  void gather_early(bool computing);

  /// Has all readers take these split values from their gathered copies, so that each is computed
  /// once.
  void pin(std::span<const ValueId> values);
  /// Has each sweep that reads a split value compute it.
  void forbid_storing(ValueId id) { is_tied_[id] = true; }

  /// The bytes of all values that are computed whole or gathered, and of one row of the others.
  /// Copies of weights do not count.
  int64_t whole_bytes() const;
  /// Whether each opaque value reaches its readers as it was made.
  bool respects_opaque() const;

 private:
  struct State {
    Cut cut;
    bool is_batch = false;
    bool lacks_rule = false;
    /// Its cut belongs to an earlier axis, and does not spread.
    bool is_settled = false;
    /// A lookup that may only be cut along its table.
    bool awaits_table = false;
  };

  bool may_take(NodeId id, Cut cut) const;
  void propagate();
  void propagate_through_lookups();
  bool pull_backward();
  void push_forward();
  /// For each value, whether something needs it whole, and whether something takes its pieces.
  struct Use {
    bool whole = false;
    bool piece = false;
  };
  void note_uses(NodeId id, std::vector<Use>& uses) const;

  const Graph* graph_;
  bool slides_ = false;
  std::vector<State> nodes_;
  std::vector<bool> copies_weights_;
  std::vector<bool> is_pinned_;
  std::vector<bool> is_tied_;
};

std::string to_string(const Cuts& cuts, const Lines& lines = {});

/// Throws std::logic_error unless each cut is one that its node's rule allows.
void verify(const Cuts& cuts);

}  // namespace wholebatch::passes
