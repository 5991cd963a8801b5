#pragma once

// Note [Ties]
// The gradient of a maximum asks where `x == x.max()`, and a user may ask where `x >= median(x)`.
// Kernels round by the size of their operands, so if `x` is computed again in other pieces, nothing
// may equal the maximum. A tie is such a value: one that a comparison sees in two ways, such as
// directly and through a selection. It is kept true by one of two means.
//
// - All sweeps cut alike, so `x` has the same bits each time. That is free, but needs kernels that
//   repeat themselves, and sweeps that neither nest nor slide.
// - `protect_ties`: what is selected within a row is selected again beside the comparison. If it is
//   selected across rows, `x` is computed once and kept whole.
//
// A choice is an index or a mask that is computed from real numbers, as a router's experts are. If
// rows are moved by it, its other readers must see the very same, and the same two means serve.
//
// A selection that outlives its evaluation is the evaluator's concern. See
// Note [Selections that last].

#include <vector>

#include "passes/cuts.h"

namespace wholebatch::passes {

/// Whether a value that is needed selects among or compares split values. Any tie has one.
bool may_have_ties(const Cuts& cuts);

/// In order, the choices from which these values follow by integers and booleans alone.
std::vector<ValueId> find_choices(const Graph& graph, std::span<const ValueId> values);

/// Returns whether it has pinned a value.
bool protect_ties(Cuts& cuts);

/// For each value, whether it is a tie when nothing is cut. Where kernels do not repeat themselves,
/// such a value must not be made again.
std::vector<bool> find_ties(const Graph& graph);

enum class Comparisons : uint8_t {
  /// With a number, a constant or an input, which is how a value that was read can return.
  WithOutsiders,
  All,
  /// Also any operator that pairs elements, as `x - x.min()` does.
  AllAndPairings,
};

/// For each value, whether one of those comparisons sees its elements.
std::vector<bool> find_compared(const Graph& graph, Comparisons counted);

/// The values still to be computed among whose elements a value was selected, if it shows a
/// selection. With `is_picked_from`, those of a selection that takes the value as its operand.
std::vector<ValueId> selected_from(const Graph& graph, ValueId id, bool is_picked_from = false);

}  // namespace wholebatch::passes
