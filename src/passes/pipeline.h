#pragma once

// The passes, in order: from a graph as it was recorded to one whose nodes have their cuts.

#include <memory>

#include "passes/cuts.h"
#include "passes/rewrite.h"

namespace wholebatch::passes {

/// What the passes need of a front end.
struct Dialect {
  Fuser fuser = nullptr;
  /// Its kernels give the same bits whenever they get the same shapes. See Note [Ties].
  bool repeats_bits = true;
  /// For dumps.
  Lines lines;
};

/// Along what to cut.
struct Strategy {
  /// With none, everything stays whole.
  Marks marks;
  /// They are the marks of the user's batch.
  bool is_batch = false;
  bool slides = false;
  /// Large values that stay whole get axes of their own.
  bool cuts_the_rest = false;
  /// All sweeps are going to cut alike. See Note [Ties].
  bool cuts_alike = false;
};

struct CutGraph {
  /// On the heap, since the cuts point to it.
  std::unique_ptr<const Graph> graph;
  Cuts cuts;
  bool has_further_axes = false;
  bool has_pins = false;
  bool must_cut_alike = false;
};

CutGraph run_passes(const Graph& graph, const Strategy& strategy, const Dialect& dialect);

}  // namespace wholebatch::passes
