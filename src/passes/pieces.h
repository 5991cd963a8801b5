#pragma once

// The signatures of one row of an operator. The body of a nested sweep is a graph of these.

#include <map>
#include <memory>
#include <tuple>

#include "passes/track.h"

namespace wholebatch::passes {

class Pieces {
 public:
  /// One row of a signature along a cut that does not slide. With an empty cut it is all of it.
  const Signature& of_call(const Signature& signature, Cut cut);
  /// An input that is one row of a result, or all of it.
  const Signature& of_leaf(const Signature& signature, int32_t result, Layout layout);
  /// See Signature::Kind::Output.
  static const Signature& output();

 private:
  /// A signature's id, a result or kNone, and a layout.
  using Key = std::tuple<uint64_t, int32_t, int32_t, int32_t, int64_t>;

  std::shared_ptr<const Graph> expansion_of(const Signature& signature, Cut cut);

  std::map<Key, std::shared_ptr<const Signature>> made_;
};

}  // namespace wholebatch::passes
