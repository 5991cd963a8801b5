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

#include <optional>

#include "block/held.h"

namespace wholebatch {

class Selections {
 public:
  Selections(const record::Trace& trace, Held& held) : trace_(trace), held_(held) {}

  /// Forgets the held selections that the step would compare with values that it computes again.
  /// Returns whether there were any.
  bool forget_stale(const passes::Extract& step);

  /// The values among which these were selected, if that matters once they have been read.
  Values sources_of_read(const Values& values);
  /// In order, the values among which earlier evaluations have selected. One that was computed
  /// again since may have rounded otherwise, and must not be held.
  Values earlier_sources() const;
  /// The micro-batches for a read with such sources. `step` computes no more than what is read.
  const plan::MicroBatches& micro_batches(const passes::Extract& step, const plan::Limits& limits);
  /// `is_repeatable` is whether the read did take those micro-batches.
  void note_read(const Values& sources, bool is_repeatable);

  /// The micro-batches that the step must take, if any. Throws if there are none that would do.
  std::optional<plan::MicroBatches> required_by(const passes::Extract& step) const;
  /// For a step that does not fit in them.
  static std::runtime_error cannot_repeat();

  void renumber(const Values& renumbered);

 private:
  const record::Trace& trace_;
  Held& held_;
  /// The sources of the selections that were read, and whether each can be computed alike.
  std::map<ir::ValueId, bool> sources_;
  plan::MicroBatches micro_batches_;
};

}  // namespace wholebatch
