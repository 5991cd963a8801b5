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
};

/// Where a factor lies in one tensor: in dimension `dim`, outside `inner` other positions.
/// A default place means that the tensor does not contain the factor.
struct Place {
  int32_t dim = -1;
  int64_t inner = 1;

  explicit operator bool() const { return dim >= 0; }
};

struct Factor {
  int64_t size = 0;
  std::vector<Place> operands;
  std::vector<Place> results;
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
};

/// The rule of reading `view` out of the dense `base`. The view's offset counts from the start of
/// the base. Every view operator comes down to this, so none needs a rule of its own.
Rule view_rule(const Geometry& base, const Geometry& view);

/// The rule of (base, source) -> base with `source` written through `view`.
Rule scatter_rule(const Geometry& base, const Geometry& view);

/// One line a factor, such as "4: 1,0 -> sum": its size, then its dimension in each tensor.
std::string to_string(const Rule& rule);

}  // namespace wholebatch::ir
