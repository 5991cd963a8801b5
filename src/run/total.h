#pragma once

#include "aten/tensor_type.h"
#include "plan/rule.h"

namespace wholebatch::run {

/// A result that is being combined from partial ones. See Note [Totals].
///
/// Terms may show the elements in different shapes, but all are dense and agree in memory order.
class Total {
 public:
  /// `term` has the type `like`, or at least its sizes. It is taken over if nothing else holds it.
  void add(at::Tensor term, const TensorType& like, plan::Combiner combiner);

  /// The sum so far in the type `like`, for a kernel to add to. Undefined if it cannot be had so.
  at::Tensor view(const TensorType& like) const;

  at::Tensor finish(const TensorType& type) &&;

 private:
  at::Tensor shaped(const plan::Geometry& like) const;

  /// Sums of half-precision terms are held in float32.
  at::Tensor accumulator_;
};

}  // namespace wholebatch::run
