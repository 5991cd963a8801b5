#pragma once

// Following an axis forward from its marks, through the rules. This is an analysis: it changes
// nothing, so the recorder can use it too, to know which tensors have the batch.

#include <deque>
#include <optional>

#include "ir/graph.h"

namespace wholebatch::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

/// How a value has the axis.
struct Track {
  Mark mark{};
  /// It would be computed a micro-batch at a time, in `mark[0]`. A whole value can have the axis
  /// too: a leaf, or the result of an operator that runs whole. Cutting resumes from there.
  bool is_split = false;

  Layout split() const { return is_split ? mark[0] : Layout{}; }
};

/// How a node takes the axis.
struct Choice {
  Cut cut;
  /// It takes an operand whole because no factor of its rule holds that operand's axis.
  bool lacks_rule = false;
  /// Its expansion takes the axis better. The tracks of its results are then the expansion's, and
  /// `cut` is that of the first part.
  bool expands = false;
};

class Tracker {
 public:
  /// With `slides`, the axis also passes through factors that slide. The graph and the marks must
  /// outlive the tracker, and may grow.
  Tracker(const Graph& graph, const Marks& marks, bool slides = false);

  /// Takes in the nodes that were added since.
  void catch_up();

  const Track& track(ValueId id) const { return tracks_[id]; }
  const Choice& choice(NodeId id) const { return choices_[id]; }
  int64_t own_bytes() const;

 private:
  /// For an expansion, whose leaves have these tracks.
  Tracker(const Graph& graph, std::deque<Track> leaves, bool slides);

  void add(NodeId id);
  Cut cut_for_operand(NodeId id, size_t operand, Layout layout) const;
  int64_t gathered_bytes(NodeId id, Cut cut) const;
  Choice choose(NodeId id) const;
  Choice pass_lookup(NodeId id, Choice choice) const;
  std::optional<Cut> follow_expansion(NodeId id, const Choice& plain);
  Mark follow(NodeId id, const Choice& choice, size_t result) const;

  const Graph* graph_;
  const Marks* marks_;
  bool slides_;
  std::deque<Track> tracks_;
  std::deque<Choice> choices_;
};

/// The rows of the longest axis along which the graph's marks cut a node. Zero if they cut none.
int64_t most_rows(const Graph& graph);

/// Where to resume cutting after an operator that ran whole. Slicing a whole value is always exact,
/// so a wrong guess can cost memory and nothing else.
Layout guess_layout(const Shape& operand, Layout layout, const Shape& result);

}  // namespace wholebatch::passes
