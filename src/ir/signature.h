#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ir/geometry.h"
#include "ir/rule.h"

namespace wholebatch::ir {

class Graph;

/// A device is known by a code: 0 for the CPU, 1 for one without memory, and above for the others.
inline bool is_accelerator(int device) { return device > 1; }

// Note [Expansions]
// A softmax has no factor along its own dimension, but a log-sum-exp and a subtraction do. So a
// signature may carry a small graph that computes the same from other operators. A pass puts that
// graph in the node's place if the axis that is being cut passes through it better.

/// An operator at given shapes: all that the planner knows about it. Nodes share signatures, and
/// a front end derives from this to add what it needs to run one.
struct Signature : std::enable_shared_from_this<Signature> {
  enum class Kind : uint8_t {
    Compute,  ///< Makes new dense results.
    Input,    ///< Stands for a tensor that exists already.
    View,     ///< Shows its one operand in another geometry.
    Output,   ///< In the body of a nested sweep, hands its operand to that sweep.
  };

  /// How a result's elements come from those of the operands. See Note [Ties].
  enum class Relation : uint8_t {
    Mixes,
    Follows,   ///< Each comes from one element of each operand, as in `abs` or a copy.
    Selects,   ///< Each is one of several elements, as in `amax` or `sort`.
    Compares,  ///< Each says how two real numbers compare.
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
    /// It holds integers or booleans.
    bool is_discrete = false;
    Relation relation = Relation::Mixes;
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
  /// If not zero, the result is the first operand with no more than this written over.
  int64_t patch_bytes = 0;
  /// It copies its last operand from the host to an accelerator.
  bool uploads = false;
  /// Its result comes from other processes, or its operand goes to them. See Note [Shards].
  bool is_remote = false;
  /// Its leaves are the operands, in order, and its roots the results. It shows no leaf through a
  /// view. See Note [Expansions].
  std::shared_ptr<const Graph> expansion;

  /// In the body of a nested sweep: the signature of which this is one row, along `whole_cut`. With
  /// an empty cut it is all of it.
  std::shared_ptr<const Signature> whole;
  Cut whole_cut;

  /// The front end's signature: this one, or the one of which it is a piece.
  const Signature& origin() const {
    const Signature* signature = this;
    while (signature->whole) {
      signature = signature->whole.get();
    }
    return *signature;
  }
};

}  // namespace wholebatch::ir
