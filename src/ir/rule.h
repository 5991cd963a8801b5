#pragma once

// A rule describes an operator and decides nothing. It lists the operator's factors: the index
// ranges along which the work can be cut. A matrix product [m,k],[k,n] -> [m,n] has three, and
// cutting k leaves partial results to be summed. What no factor names must stay whole.

#include <cstdint>
#include <string>
#include <vector>

#include "ir/geometry.h"

namespace wholebatch::ir {

/// How the partial results of micro-batches become the whole result.
enum class Combiner : uint8_t {
  None,  ///< They do not: the result must contain the factor.
  Sum,
  Product,
  Max,
  Min,
  LogSumExp,
  Moments,  ///< Count, mean and squared deviations along dimension 0, merged by Chan's formula.
  Exponentials,  ///< Along dimension 0, a maximum and the sum of `exp(element - maximum)`.
};

/// Where a factor lies in one tensor: in dimension `dim`, outside `inner` other positions.
/// A default place means that the tensor does not contain the factor.
struct Place {
  int32_t dim = -1;
  int64_t inner = 1;
  /// Only for a factor that slides: the tensor's rows for each of the factor's, and in all.
  int64_t step = 1;
  int64_t length = 0;

  explicit operator bool() const { return dim >= 0; }
};

// Note [Halos]
// A convolution reads the neighbours of a row, and its tensors differ in length. Its factor
// "slides". The piece [a, b) of such a factor is the same call, padding included, on fewer rows:
// each tensor has its rows from `a * step` up to `length - (size - b) * step`. The results are
// right except within `halo` rows of the factor from an end at which the piece was cut. So a piece
// is made that much longer than what is needed of it, and the pieces of a sweep overlap. No piece
// is shorter than `halo + 1`.
//
// Overlapping pieces would count twice in a sum. A summed result must be linear in one operand,
// `terms`, of which each piece gets its own rows only, and zeros for the others.
//
// Note [Lookups]
// A lookup takes or puts the rows of a table, its first operand, at the entries of an index. No
// piece of the one side matches a piece of the other, so one side stays whole, and it has factors
// for both choices:
//
//                       y = x[index]                     x[index] += y
//   along the entries   x is whole                       each piece adds into all of x
//   along the table     each piece fills its rows of y   y is whole
//
// So an axis ends at a lookup, and another begins there, whose length may depend on data: the rows
// that a mask selects, a graph's edges, or an expert's tokens. The smaller side stays whole.
struct Factor {
  enum class Side : uint8_t { None, Entries, Table };

  int64_t size = 0;
  std::vector<Place> operands;
  std::vector<Place> results;
  /// The kernel must be told at which row its piece starts, as under a causal mask. So a piece has
  /// to be one run of rows.
  bool is_ordered = false;
  /// See Note [Halos].
  bool slides = false;
  int64_t halo = 0;
  int32_t terms = -1;
  /// See Note [Lookups].
  Side side = Side::None;
  /// Kernel workspace that only a cut along this factor takes, for all rows.
  int64_t workspace = 0;

  /// The rows that a tensor has in a piece.
  Rows rows_at(Place place, Rows piece) const;
  /// The least piece in which these rows of a tensor are right.
  Rows piece_for(Place place, Rows rows) const;
};

/// A cut of an operator is a layout of its factors: `dim` is the index of the factor.
using Cut = Layout;

struct Rule {
  std::vector<Factor> factors;
  std::vector<Combiner> combiners;  ///< One for each result.

  /// The cut that takes the operand, or makes the result, in this layout. Empty if none does.
  Cut cut_for_operand(size_t operand, Layout layout) const;
  Cut cut_for_result(size_t result, Layout layout) const;

  /// The layout that a cut gives an operand or a result. Empty if it stays whole.
  Layout operand_layout(size_t operand, Cut cut) const;
  Layout result_layout(size_t result, Cut cut) const;

  bool slides(Cut cut) const { return cut && factors[cut.dim].slides; }
  Factor::Side side(Cut cut) const { return cut ? factors[cut.dim].side : Factor::Side::None; }
};

/// The piece of an operator that one sweep is at. With nested sweeps a call has several, from the
/// outermost, and the rule of each is that of the piece before.
struct Slice {
  const Rule* rule = nullptr;
  Cut cut;
  Rows rows;

  const Factor& factor() const { return rule->factors[cut.dim]; }
  Layout operand_layout(size_t operand) const { return rule->operand_layout(operand, cut); }
  Layout result_layout(size_t result) const { return rule->result_layout(result, cut); }
  Rows operand_rows(size_t index) const { return factor().rows_at(factor().operands[index], rows); }
  Rows result_rows(size_t index) const { return factor().rows_at(factor().results[index], rows); }
};

/// The rule of reading `view` out of the dense `base`. The view's offset counts from the start of
/// the base. Every view operator comes down to this, so none needs a rule of its own.
Rule view_rule(const Geometry& base, const Geometry& view);

/// The rule of (base, source) -> base with `source` written through `view`.
Rule scatter_rule(const Geometry& base, const Geometry& view);

/// One line a factor, such as "4: 1,0 -> sum": its size, then its dimension in each tensor.
std::string to_string(const Rule& rule);

}  // namespace wholebatch::ir
