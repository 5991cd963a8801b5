#pragma once

#include "aten/tensor_type.h"
#include "ir/rule.h"

namespace wholebatch::run {

/// Makes `total` the combination of itself and `term`.
void combine(at::Tensor total, const at::Tensor& term, ir::Combiner combiner);

/// A result that is being combined from partial ones. See Note [Totals].
///
/// Terms may show the elements in different shapes, but all are dense and agree in memory order.
class Total {
 public:
  /// `term` has the type `like`, or at least its sizes. It is taken over if nothing else holds it.
  void add(at::Tensor term, const TensorType& like, ir::Combiner combiner);

  /// The sum so far in the shape of `like`, for a kernel to add to. Undefined if there is none yet.
  at::Tensor view(const TensorType& like) const;

  at::Tensor finish(const TensorType& type) &&;

  /// What a result of this type is held in until it is finished.
  static TensorType accumulator_type(TensorType type, ir::Combiner combiner);
  /// Hands the accumulator over, undefined if there is no term yet, and takes a dense one back.
  at::Tensor release() { return std::move(accumulator_); }
  void restore(at::Tensor accumulator) { accumulator_ = std::move(accumulator); }

 private:
  at::Tensor shaped(const ir::Geometry& like) const;

  /// See Note [Wide partials].
  at::Tensor accumulator_;
};

}  // namespace wholebatch::run
