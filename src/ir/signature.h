#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ir/geometry.h"
#include "ir/rule.h"

namespace wholebatch::ir {

// Note [Ties]
// The gradient of a maximum asks where `x == x.max()`. Kernels round by the size of their operands,
// so if `x` were computed again in other micro-batches, nothing might equal the maximum. In a
// program that selects among or compares split values, all sweeps over a batch therefore cut it
// alike. And a selection that an earlier evaluation has left is made again when its operand is.

/// An operator at given shapes: all that the planner knows about it. Nodes share signatures, and
/// a front end derives from this to add what it needs to run one.
struct Signature : std::enable_shared_from_this<Signature> {
  enum class Kind : uint8_t {
    Compute,  ///< Makes new dense results.
    Input,    ///< Stands for a tensor that exists already.
    View,     ///< Shows its one operand, which is no view, in another geometry.
  };

  struct Operand {
    /// Only its shape is read: it passes its layout on, but nothing waits for it.
    bool shape_only = false;
    /// Result 0 can be written over it once nothing else needs it.
    bool reusable = false;
    /// Kernel workspace that grows and shrinks with this operand.
    int64_t workspace = 0;
    /// More of it, which is taken only by a cut that leaves a result partial.
    int64_t partial_workspace = 0;
  };

  struct Result {
    Geometry geometry;
    int device = 0;
    int64_t workspace = 0;
    /// Bytes an element while its partial results are combined, if more than its own.
    int64_t sum_itemsize = 0;
    /// Meaningful only to the kernels that share it, so it cannot be sliced, joined or stored.
    bool opaque = false;
    /// It selects or compares its operands' elements. See Note [Ties].
    bool has_ties = false;
  };

  Signature();
  Signature(const Signature&) = delete;
  Signature& operator=(const Signature&) = delete;
  virtual ~Signature() = default;

  /// Never shared by two signatures of a process, so it can key a cache.
  const uint64_t id;
  std::string name;
  Kind kind = Kind::Compute;
  std::vector<Operand> operands;
  std::vector<Result> results;
  Rule rule;
  double flops = 0;
  /// Kernel workspace that no cut makes smaller.
  int64_t fixed_workspace = 0;
  /// The result is the sum of the operands' memory, element by element: `a + b`, or a view that
  /// only renames the elements of its base. Partial sums pass through it.
  bool linear = false;
  /// It can add a partial sum to an accumulator without making the partial sum first.
  bool accumulates = false;
};

}  // namespace wholebatch::ir
