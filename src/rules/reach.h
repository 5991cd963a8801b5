#pragma once

// How a sliding factor is written. See Note [Halos]. An operator and its backward have tensors of
// two lengths, those of the forward's input and output, and a rule says how the two are related:
//
//   slide(builder, 2, [](const Extent& extent) { return Reach{.halo = 1}; });

#include <c10/util/FunctionRef.h>

#include "kernels/tile.h"
#include "rules/builder.h"

namespace wholebatch::rules {

/// One of the last dimensions of a call.
struct Extent {
  /// Its place among them, from the outermost.
  int32_t index = 0;
  int64_t input = 0;
  int64_t output = 0;
  /// The call makes the gradient of the input.
  bool is_reverse = false;
};

struct Reach {
  int64_t input_step = 1;
  int64_t output_step = 1;
  int64_t halo = 0;
  /// The kernel refuses an input with fewer rows.
  int64_t least_input = 1;
};

/// Gives nothing for a dimension in which a piece would not be exact.
using Measure = c10::function_ref<std::optional<Reach>(const Extent&)>;

/// The extents of the call's last `count` dimensions. There are none if it has no elements.
std::vector<Extent> extents(const Builder& builder, int count);

/// Adds a factor for each of those dimensions.
void slide(Builder& builder, int count, Measure measure);

/// Row `i` of a coarse tensor is tied to the `span` rows of a fine one from `i * stride - padding`.
struct Windows {
  int64_t span = 1;
  int64_t stride = 1;
  int64_t padding = 0;

  /// The halo of a kernel that makes the coarse tensor: the windows that reach past a piece.
  int64_t gather_halo(int64_t fine, int64_t coarse) const;
  /// The halo of one that makes the fine tensor: the rows that windows of other pieces reach.
  int64_t scatter_halo(int64_t fine, int64_t coarse) const;
};

/// Appends arguments that say where a piece lies in the last `count` dimensions of an operand, or
/// with -1 of the first result.
void append_ranges(Builder& builder, int count, int32_t operand);
/// Reads the last of those, given the sizes that the piece has in these dimensions.
std::vector<ops::Range> last_ranges(const Stack& arguments, at::IntArrayRef sizes);
/// And removes them.
std::vector<ops::Range> pop_ranges(Stack& arguments, at::IntArrayRef sizes);

/// Whether a slice that keeps so many of `length` rows should slide. Each piece carries as many
/// more rows as the slice leaves out.
inline bool is_shift(int64_t kept, int64_t length) { return kept < length && length < 2 * kept; }

/// One item of a list that has one for each dimension, or one for all, or none.
int64_t item_of(const Call& call, std::string_view name, int32_t index, int64_t otherwise);

class Table;
void add_sliding(Table& table);

}  // namespace wholebatch::rules
