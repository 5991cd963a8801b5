#pragma once

// The notation of rules. Dimensions that carry the same label form a factor:
//
//   self:mk mat2:kn -> +mn
//
// Operands go by their names or their positions in the schema, and results by their order.
//
//   a-z  a label                 _  one dimension that stays whole
//   .    any number of labelled dimensions, aligned from the right between tensors
//   *    any number of dimensions that stay whole
//   ~    before an operand's name: it broadcasts
//   +    before a result: it is summed over the labels that it lacks
//
// An operand that is not named stays whole. A label forms no factor if its sizes disagree, or if a
// result lacks it and has no combiner. So a pattern that does not fit a call costs a split, not a
// result.

#include <string>
#include <string_view>
#include <vector>

namespace wholebatch::rules {

struct Pattern {
  struct Operand {
    std::string name;
    std::string dims;
    bool broadcasts = false;
  };

  struct Result {
    std::string dims;
    bool summed = false;
  };

  std::vector<Operand> operands;
  std::vector<Result> results;

  /// Throws `std::invalid_argument` with a clause that says what is wrong.
  static Pattern parse(std::string_view text);
};

}  // namespace wholebatch::rules
