// Grouped matrix products, as in a mixture of experts. The rows of one group follow those of the
// last, and "offs" has the end of each. A piece of the rows is the same call with those ends moved.

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

/// The schema's, and then the row at which the piece starts.
enum Argument : uint8_t { Self, Other, Ends, Bias, OutDtype, Start };

/// The rows that are grouped: those of the one operand that is a matrix, or else the ones that are
/// summed over.
int64_t grouped_rows(const Tensor& self, const Tensor& other) {
  return self.dim() == 2 && other.dim() == 3 ? self.size(0) : other.size(self.dim() == 2 ? 0 : 1);
}

Tensor ends_in_piece(const Stack& arguments) {
  const int64_t rows = grouped_rows(arguments[Self].toTensor(), arguments[Other].toTensor());
  return arguments[Ends].toTensor().sub(arguments[Start].toInt()).clamp_(0, rows);
}

/// Calls `use(group, first, count)` for each group that has rows in the piece.
template <class Use>
void for_groups(const Stack& arguments, Use use) {
  const Tensor ends = ends_in_piece(arguments).cpu();
  const auto each = ends.accessor<int32_t, 1>();
  const int64_t rows = grouped_rows(arguments[Self].toTensor(), arguments[Other].toTensor());
  for (int64_t group = 0, first = 0; group < ends.numel(); ++group) {
    if (const int64_t end = std::min<int64_t>(each[group], rows); end > first) {
      use(group, first, end - first);
      first = end;
    }
  }
}

std::vector<int64_t> result_sizes(const Tensor& self, const Tensor& other, int64_t groups) {
  std::vector<int64_t> sizes{self.size(-2), other.size(-1)};
  if (self.dim() == other.dim()) {
    sizes.insert(sizes.begin(), groups);
  }
  return sizes;
}

/// For two matrices.
void add_group_products(const Tensor& total, const Stack& arguments) {
  for_groups(arguments, [&](int64_t group, int64_t first, int64_t count) {
    total[group].addmm_(arguments[Self].toTensor().narrow(1, first, count),
                        arguments[Other].toTensor().narrow(0, first, count));
  });
}

/// PyTorch's kernels take only such matrices.
bool is_aligned(const Tensor& tensor) {
  constexpr int64_t kAlignment = 16;
  const auto [inner, outer] = std::minmax({tensor.stride(-1), tensor.stride(-2)});
  return inner == 1 && outer * tensor.element_size() % kAlignment == 0 &&
         tensor.storage_offset() * tensor.element_size() % kAlignment == 0;
}

void multiply(const c10::OperatorHandle& op, Stack& stack) {
  const Tensor self = stack[Self].toTensor();
  const Tensor other = stack[Other].toTensor();
  if (!self.is_cpu() && is_aligned(self) && is_aligned(other)) {
    stack[Ends] = ends_in_piece(stack);
    stack.pop_back();
    op.callBoxed(stack);
    return;
  }
  // Rows after the last group are left as they are by PyTorch too.
  const Tensor result =
      at::empty(result_sizes(self, other, stack[Ends].toTensor().numel()), self.options());
  if (self.dim() == other.dim()) {
    add_group_products(result.zero_(), stack);
  } else {
    for_groups(stack, [&](int64_t group, int64_t first, int64_t count) {
      Tensor part = result.narrow(self.dim() == 2 ? 0 : 1, first, count);
      self.dim() == 2 ? at::mm_out(part, self.narrow(0, first, count), other[group])
                      : at::mm_out(part, self[group], other.narrow(1, first, count));
    });
  }
  stack = {result};
}

/// PyTorch's meta kernel takes bfloat16 alone. What fails here is left to the real kernel.
Stack grouped_shapes(const Call& call) {
  const Tensor self = call.tensor("self");
  const Tensor other = call.tensor("mat2");
  const at::ScalarType dtype = self.scalar_type();
  const auto is_operand = [&](const Tensor& tensor) {
    return (tensor.dim() == 2 || tensor.dim() == 3) && tensor.scalar_type() == dtype;
  };
  TORCH_CHECK_NOT_IMPLEMENTED(
      (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf) && is_operand(self) &&
          is_operand(other) && self.size(-1) == other.size(-2) && !call.has("bias") &&
          (!call.has("out_dtype") || call["out_dtype"].toScalarType() == dtype) &&
          call.has("offs") == (self.dim() == 2 || other.dim() == 2),
      "the operands are not those of a plain grouped product");
  const Tensor ends = call.optional_tensor("offs").value_or(Tensor());
  const int64_t groups = ends.defined() ? ends.numel() : self.size(0);
  TORCH_CHECK_NOT_IMPLEMENTED(
      (!ends.defined() || (ends.dim() == 1 && ends.scalar_type() == at::kInt)) &&
          (self.dim() == 2 || self.size(0) == groups) &&
          (other.dim() == 2 || other.size(0) == groups),
      "the groups differ in number");
  return {self.new_empty(result_sizes(self, other, groups))};
}

void grouped(Builder& builder) {
  Kernel& kernel = builder.kernel();
  const Tensor self = builder.tensor("self");
  const Tensor other = builder.tensor("mat2");
  kernel.flops = 2.0 * static_cast<double>(self.size(-2) * self.size(-1)) *
                 static_cast<double>(other.size(-1) * (builder.has("offs") ? 1 : self.size(0)));
  if (!builder.has("offs")) {
    builder.pattern("self:g__ mat2:g__ -> g__");
    return;
  }
  const int32_t start = builder.append_argument(0);
  kernel.implementation.substitute = multiply;
  kernel.call.arguments[OutDtype] = c10::IValue();  // It follows operands that were widened.
  if (self.dim() == other.dim()) {
    builder.pattern("self:mr mat2:rn -> +_mn");
    builder.holds_start({start, 0, 1});
    kernel.implementation.accumulate = add_group_products;
  } else if (self.dim() == 2) {
    builder.pattern("self:r_ mat2:__n -> rn");
    builder.holds_start({start, 0, 0});
  } else {
    builder.pattern("self:_m_ mat2:_r -> mr");
    builder.holds_start({start, 1, 1});
  }
}

}  // namespace

void add_grouped(Table& table) {
  table["_grouped_mm"] = {.describe = grouped, .meta = grouped_shapes};
}

}  // namespace wholebatch::rules
