// Note [Checks of data]
// Some kernels check their operands' values, such as that a label names a class. A result that
// nothing uses is not computed, so when only the gradient is wanted, that kernel never runs. Its
// check is then made in one of three places:
//   - Most backward kernels make it themselves, as `scatter_add` does for `gather`.
//   - The others get an `Implementation::check`, which runs on each micro-batch before they do.
//   - Where the gradient takes no such kernel, the check is recorded as an assertion.
// A lowering keeps the checks of the kernel that it replaces by passing values through `in_range`.

#include "kernels/checks.h"

#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_assert_async.h>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

void check_probabilities(const c10::OperatorHandle& op, const Stack& arguments) {
  const Call call(op, arguments);
  ops::check_range(call.tensor("self"), 0, 1, "all elements of input should be between 0 and 1");
  ops::check_range(call.tensor("target"), 0, 1, "all elements of target should be between 0 and 1");
}

void check_tokens(const c10::OperatorHandle& op, const Stack& arguments) {
  const Call call(op, arguments);
  ops::check_indices(call.tensor("indices"), call.integer("num_weights"), std::nullopt,
                     "index out of range in self: index");
}

Describe with_check(Implementation::Check check) {
  return [check](Builder& builder) { builder.kernel().implementation.check = check; };
}

/// The meta kernels of products let mixed dtypes pass. What throws here is left to the real kernel.
void require_one_dtype(Builder& builder) {
  const std::vector<TensorType>& types = builder.kernel().call.operand_types;
  const auto is_like_first = [&](const TensorType& type) {
    return type.element.dtype == types[0].element.dtype;
  };
  TORCH_CHECK(std::ranges::all_of(types, is_like_first), "the operands of ", builder.kernel().name,
              " must have the same dtype");
}

void assert_indices(const Tensor& indices, int64_t low, int64_t size) {
  const bool is_index = indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt;
  if (is_index && indices.numel() > 0) {
    at::_assert_async((indices.ge(low) & indices.lt(size)).all(),
                      c10::str("an index is out of bounds for a dimension of size ", size));
  }
}

/// Whether "self" alone is differentiated, and not what is added to it.
bool only_passes_gradient(const Call& call, const char* source) {
  return call.tensor("self").requires_grad() && !call.tensor(source).requires_grad();
}

// Each of these records the assertions for a call that needs them, and says whether it did.

bool assert_along_dim(const Call& call) {
  const Tensor self = call.tensor("self");
  if (self.dim() == 0 || !only_passes_gradient(call, call.has("src") ? "src" : "source")) {
    return false;
  }
  assert_indices(call.tensor("index"), 0, self.size(call.integer("dim")));
  return true;
}

bool assert_flat(const Call& call) {
  if (!call.flag("accumulate") || !only_passes_gradient(call, "source")) {
    return false;
  }
  const int64_t size = call.tensor("self").numel();
  assert_indices(call.tensor("index"), -size, size);
  return true;
}

bool assert_each_dim(const Call& call) {
  if (!call.flag("accumulate") || !only_passes_gradient(call, "values")) {
    return false;
  }
  const Tensor self = call.tensor("self");
  for (int64_t dim = 0; const c10::IValue& item : call["indices"].toListRef()) {
    const Tensor index = item.isTensor() ? item.toTensor() : Tensor();
    const bool is_mask = index.defined() && index.element_size() == 1;
    if (index.defined() && dim < self.dim()) {
      assert_indices(index, -self.size(dim), self.size(dim));
    }
    dim += is_mask ? index.dim() : 1;
  }
  return true;
}

/// The gradient of the target alone is a formula, with no backward kernel.
bool assert_probabilities(const Call& call) {
  const Tensor self = call.tensor("self");
  const Tensor target = call.tensor("target");
  if (self.requires_grad() || !target.requires_grad()) {
    return false;
  }
  at::_assert_async((self.ge(0) & self.le(1) & target.ge(0) & target.le(1)).all(),
                    "all elements of input and target should be between 0 and 1");
  return true;
}

/// A sparse gradient takes the indices as they are.
bool assert_sparse_tokens(const Call& call) {
  const Tensor weight = call.tensor("weight");
  if (!call.flag("sparse") || !weight.requires_grad() || weight.dim() != 2) {
    return false;
  }
  assert_indices(call.tensor("indices"), 0, weight.size(0));
  return true;
}

/// The gradient does not take the fill value. Converting it throws at once if it overflows.
bool assert_fill_value(const Call& call) {
  if (!call["value"].isScalar() || !call.tensor("self").requires_grad()) {
    return false;
  }
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND2(
      at::kHalf, at::kBFloat16, call.tensor("self").scalar_type(), "masked_fill",
      [&] { static_cast<void>(call["value"].toScalar().to<scalar_t>()); });
  return true;
}

}  // namespace

void add_checks(Table& table) {
  table.rule({"in_range"}, [](Builder& builder) { builder.pointwise(); });
  table.extend({"binary_cross_entropy_backward"}, with_check(check_probabilities));
  table.extend({"embedding_dense_backward"}, with_check(check_tokens));
  table.extend({"mm.", "bmm.", "mv", "addmm.", "baddbmm.", "addmv", "convolution"},
               require_one_dtype);

  const auto assert_first = [&](Table::Names names, bool (*asserts)(const Call&)) {
    for (const char* name : names) {
      Lowering& lower = table[name].lower;
      lower = [asserts, otherwise = std::move(lower)](const Call& call, Tracer& tracer) -> Returns {
        const bool asserted = at::GradMode::is_enabled() && asserts(call);
        Returns returns = otherwise ? otherwise(call, tracer) : std::nullopt;
        return asserted && !returns ? call.call_with({}) : std::move(returns);
      };
    }
  };
  assert_first({"index_add", "index_copy", "scatter_add", "scatter_reduce"}, assert_along_dim);
  assert_first({"put"}, assert_flat);
  assert_first({"index_put"}, assert_each_dim);
  assert_first({"binary_cross_entropy"}, assert_probabilities);
  assert_first({"embedding"}, assert_sparse_tokens);
  assert_first({"masked_fill"}, assert_fill_value);
}

}  // namespace wholebatch::rules
