#pragma once

// Note [Selections that last]
// A maximum can outlive the evaluation that found it, while the values among which it was found do
// not. A later evaluation that computes those again, to compare them with it, may round otherwise
// (see Note [Ties]).
//
// - If the maximum is held, it is forgotten and found again.
// - If it has left the graph, as a number or through NumPy, it cannot be. So it is found in
//   cautious micro-batches, and an evaluation that compares those values with something from
//   outside the graph takes the same ones.
// - Whoever reads split values, or a few of their rows, may pick one outside the graph, as in
//   `max(h.tolist())`. Most do not, so here the same micro-batches are taken only if they fit.
// - Spares stand between such values and their inputs, and may be given up at any time. So they are
//   computed in those micro-batches too, and others are given up when a read selects.

#include <set>

#include "block/held.h"

namespace wholebatch {

class Selections {
 public:
  Selections(const record::Trace& trace, Held& held) : trace_(trace), held_(held) {}

  /// Forgets the held selections and spares that the step would compare with values that it
  /// computes again. Returns whether there were any.
  bool forget_stale(const passes::Extract& step);

  /// The values among which a read selects, or lets its reader select.
  struct Sources {
    Values values;
    /// The graph itself selects among them.
    bool are_certain = false;
  };

  Sources sources_of_read(const Values& values);
  /// The split values whose elements these show, when they are read or held.
  Sources possible_sources_of(const Values& values) const;
  /// In order, the values among which earlier evaluations have selected. One that was computed
  /// again since may have rounded otherwise, and must not be held.
  Values earlier_sources() const;
  /// Whether earlier reads have selected, and whether the graph itself has in one.
  bool has_sources() const { return !sources_.empty() || !possible_sources_.empty(); }
  bool has_certain_sources() const { return !sources_.empty(); }
  /// Whether a read with such sources would get other micro-batches than those before it.
  bool starts_anew(const Sources& sources) const {
    return sources_.empty() && (sources.are_certain || possible_sources_.empty());
  }
  /// The micro-batches for a read with such sources. `step` computes no more than what is read.
  const plan::MicroBatches& micro_batches(const Sources& sources, const passes::Extract& step,
                                          const plan::Limits& limits);
  /// `is_repeatable` is whether the read did take those micro-batches.
  void note_read(const Sources& sources, bool is_repeatable);

  /// Gives an evaluation the micro-batches of the reads that it depends on, if any. Throws if it
  /// must have them and there are none that would do.
  void constrain(Evaluation& evaluation) const;
  /// For a step that does not fit in them.
  static std::runtime_error cannot_repeat();

  void renumber(const Values& renumbered);

 private:
  /// The spares and held selections that the step compares, and that come from one value as two
  /// evaluations computed it.
  Values mismatched(const passes::Extract& step) const;

  const record::Trace& trace_;
  Held& held_;
  /// The sources of the selections that were read, and whether each can be computed alike.
  std::map<ir::ValueId, bool> sources_;
  /// The sources that are not certain, and can be computed alike.
  std::set<ir::ValueId> possible_sources_;
  plan::MicroBatches micro_batches_;
};

}  // namespace wholebatch
