#include "run/total.h"

#include <ATen/ops/logaddexp.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include "aten/kernel.h"
#include "kernels/ops.h"

namespace wholebatch::run {

using ir::Combiner;

void combine(at::Tensor total, const at::Tensor& term, Combiner combiner) {
  switch (combiner) {
    case Combiner::Sum:
      total.add_(term);
      return;
    case Combiner::Product:
      total.mul_(term);
      return;
    case Combiner::Max:
      at::maximum_out(total, total, term);
      return;
    case Combiner::Min:
      at::minimum_out(total, total, term);
      return;
    case Combiner::LogSumExp:
      at::logaddexp_out(total, total, term);
      return;
    case Combiner::Moments:
      ops::merge_moments(total, term);
      return;
    case Combiner::Exponentials:
      ops::merge_exponentials(total, term);
      return;
    case Combiner::None:
      break;
  }
  TORCH_INTERNAL_ASSERT(false, "wholebatch: a partial result has no combiner");
}

TensorType Total::accumulator_type(TensorType type, Combiner combiner) {
  type.element.dtype = total_dtype(type.element.dtype, combiner);
  type.geometry.itemsize = static_cast<int64_t>(c10::elementSize(type.element.dtype));
  return type;
}

at::Tensor Total::shaped(const ir::Geometry& like) const {
  ir::Geometry geometry = like;
  geometry.itemsize = accumulator_.element_size();
  return alias(accumulator_, geometry, element_of(accumulator_));
}

void Total::add(at::Tensor term, const TensorType& like, Combiner combiner) {
  if (accumulator_.defined()) {
    combine(shaped(like.geometry), term, combiner);
    return;
  }
  const TensorType type = accumulator_type(like, combiner);
  const bool adopts = is_sole_owner(term) && conforms(term, type.geometry, type.element);
  accumulator_ = adopts ? std::move(term) : allocate(type.geometry, type.element).copy_(term);
}

at::Tensor Total::view(const TensorType& like) const {
  return accumulator_.defined() ? shaped(like.geometry) : at::Tensor();
}

at::Tensor Total::finish(const TensorType& type) && {
  TORCH_INTERNAL_ASSERT(accumulator_.defined(), "wholebatch: a total has no terms");
  at::Tensor total = shaped(type.geometry);
  accumulator_.reset();
  return element_of(total) == type.element ? total
                                           : allocate(type.geometry, type.element).copy_(total);
}

}  // namespace wholebatch::run
