#pragma once

// Following the batch: forward from the inputs as a step is recorded, then backward from the
// consumers once it is known what must be computed.

#include <span>
#include <vector>

#include "ir/graph.h"

namespace wholebatch::plan {

using namespace ir;

struct Choice {
  Cut cut;
  bool lacks_rule = false;
};

/// The cut that an operator takes on these operands. Where two batch axes meet, it is the one that
/// leaves the fewest bytes to be gathered.
Choice choose_cut(const Graph& graph, const Signature& signature,
                  std::span<const ValueId> operands);

/// Where the batch is in a result of a node whose cut has been chosen.
Batch follow_batch(const Graph& graph, NodeId id, size_t result);

/// Where to resume splitting after an operator that ran whole. Slicing a whole value is always
/// exact, so a wrong guess can cost memory and nothing else.
Layout guess_batch(const Shape& operand, Layout batch, const Shape& result);

/// The part of a graph that some roots need, with its final cuts.
class Subgraph {
 public:
  /// `effects` are nodes that must run although they have no result.
  Subgraph(const Graph& graph, std::span<const ValueId> roots,
           std::span<const NodeId> effects = {});

  const Graph& graph() const { return *graph_; }
  /// The nodes to run, in program order.
  const std::vector<NodeId>& nodes() const { return nodes_; }
  /// The known values that they read, in program order.
  const std::vector<ValueId>& leaves() const { return leaves_; }
  bool needs(ValueId id) const { return needed_[id]; }
  Cut cut(NodeId id) const { return cuts_[id]; }
  Layout split(ValueId id) const;
  /// The rows of its longest batch. Zero if no node is cut.
  int64_t most_rows() const;

 private:
  bool pull_backward();
  void push_forward();

  const Graph* graph_;
  std::vector<NodeId> nodes_;
  std::vector<ValueId> leaves_;
  std::vector<bool> needed_;
  std::vector<Cut> cuts_;
};

}  // namespace wholebatch::plan
