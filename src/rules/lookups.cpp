// What lookups have beyond their labels: factors along the table, and sums that go straight into
// their accumulators. See Note [Lookups].

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include "kernels/lookup.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

/// Reads a call's lookup from its arguments, whose first is the table.
using Reader = ops::Lookup (*)(const Stack& arguments);

/// (self, indices, ...)
ops::Lookup by_indices(const Stack& arguments) {
  ops::Lookup lookup{.allows_negative = true};
  for (int64_t dim = 0; const c10::IValue& item : arguments[1].toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) {
      lookup.indices.push_back(item.toTensor());
      lookup.dims.push_back(dim);
    }
    ++dim;
  }
  if (!lookup.dims.empty() && lookup.dims.back() - lookup.dims[0] < std::ssize(lookup.dims)) {
    lookup.first_entry_dim = lookup.dims[0];  // They are adjacent.
  }
  return lookup;
}

/// (self, dim, index, ...)
ops::Lookup along_dim(const Stack& arguments) {
  const int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), arguments[0].toTensor().dim());
  return {.indices = {arguments[2].toTensor()}, .dims = {dim}, .first_entry_dim = dim};
}

/// With the rows of the table that this call has, which are its last argument.
template <Reader kRead>
ops::Lookup in_piece(const Stack& arguments) {
  ops::Lookup lookup = kRead(arguments);
  lookup.table_rows = arguments.back().toIntVector();
  return lookup;
}

/// Runs the operator itself if the call has all of the table.
bool ran_plainly(const c10::OperatorHandle& op, Stack& stack) {
  if (!stack.back().toListRef().empty()) {
    return false;
  }
  stack.pop_back();
  op.callBoxed(stack);
  return true;
}

template <Reader kRead>
void add_taken(const Tensor& total, const Stack& arguments) {
  ops::add_taken(total, arguments[0].toTensor(), in_piece<kRead>(arguments));
}

template <Reader kRead>
void take(const c10::OperatorHandle& op, Stack& stack) {
  if (!ran_plainly(op, stack)) {
    const Tensor piece = stack[0].toTensor();
    // Adding to the negative zero changes nothing, not even another zero's sign.
    const at::Scalar zero = piece.is_complex() ? at::Scalar(c10::complex(-0.0, -0.0)) : -0.0;
    const Tensor taken = at::full(kRead(stack).entry_sizes(piece), zero, piece.options());
    add_taken<kRead>(taken, stack);
    stack = {taken};
  }
}

// These write what a call puts into `target`, which stands for its table.

/// (self, indices, values, accumulate, ...)
void index_put_into(const Tensor& target, const Stack& arguments) {
  const ops::Lookup lookup = in_piece<by_indices>(arguments);
  const Tensor& values = arguments[2].toTensor();
  const bool adds = arguments[3].toBool();
  if (!lookup.table_rows.empty()) {
    ops::put(target, values, lookup, adds);
    return;
  }
  const Tensor& first = lookup.indices[0];
  if (adds && target.is_cpu() && lookup.indices.size() == 1 && first.dim() == 1 &&
      values.sizes().equals(lookup.entry_sizes(target))) {  // Faster, and adds in a fixed order.
    const int64_t dim = lookup.dims[0];
    target.index_add_(dim, at::where(first.lt(0), first.add(target.size(dim)), first), values);
    return;
  }
  c10::List<std::optional<Tensor>> indices;
  for (const c10::IValue& item : arguments[1].toListRef()) {
    indices.push_back(item.toOptional<Tensor>());
  }
  Tensor written = target;
  at::_index_put_impl_(written, indices, values, adds);
}

/// (self, dim, index, source, alpha), where alpha is 1 if the table is cut.
void index_add_into(const Tensor& target, const Stack& arguments) {
  const ops::Lookup lookup = in_piece<along_dim>(arguments);
  const Tensor& source = arguments[3].toTensor();
  if (lookup.table_rows.empty()) {
    target.index_add_(lookup.dims[0], lookup.indices[0], source, arguments[4].toScalar());
  } else {
    ops::put(target, source, lookup, /*adds=*/true);
  }
}

/// (self, dim, index, source)
void index_copy_into(const Tensor& target, const Stack& arguments) {
  ops::put(target, arguments[3].toTensor(), in_piece<along_dim>(arguments), /*adds=*/false);
}

/// (self, dim, index, src, ...)
void scatter_add_into(const Tensor& target, const Stack& arguments) {
  target.scatter_add_(arguments[1].toInt(), arguments[2].toTensor(), arguments[3].toTensor());
}

template <Implementation::Accumulate kPutInto>
void lower_put(const c10::OperatorHandle& op, Stack& stack) {
  if (!ran_plainly(op, stack)) {
    const Tensor piece = stack[0].toTensor();
    const Tensor target = op.schema().is_mutable() ? piece : piece.clone();
    kPutInto(target, stack);
    stack = {target};
  }
}

/// Whether the kernels for a piece of the table cover the call. Others are cut along their entries
/// alone, or are faulty, which the operator itself will say.
bool can_cut_table(const Builder& builder, const ops::Lookup& lookup) {
  const Tensor table = builder.tensor("self");
  const at::ScalarType dtype = table.scalar_type();
  const auto is_plain = [&](const Tensor& index) {
    return (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt) &&
           index.sizes() == lookup.indices[0].sizes() &&
           (index.dim() == 1 || (index.dim() > 1 && index.is_contiguous()));
  };
  const bool can_add = dtype == at::kLong || dtype == at::kComplexFloat ||
                       dtype == at::kComplexDouble ||
                       (at::isFloatingType(dtype) && table.element_size() > 1);
  return can_add && table.numel() > 0 && table.dim() > 0 && !lookup.indices.empty() &&
         std::ranges::all_of(lookup.indices, is_plain) && builder.kernel().slicing.counters.empty();
}

void add_table_factors(Builder& builder, const ops::Lookup& lookup, bool takes) {
  const ir::Geometry& table = builder.operand_geometry(0);
  for (const int64_t dim : lookup.dims) {
    ir::Factor factor{.size = table.sizes[dim],
                      .operands = std::vector<ir::Place>(builder.kernel().operands.size()),
                      .results = {ir::Place{}},
                      .side = ir::Factor::Side::Table,
                      .workspace = 2 * table.bytes()};
    factor.operands[0] = {static_cast<int32_t>(dim)};
    factor.results[0] = takes ? ir::Place{} : factor.operands[0];
    builder.add_factor(std::move(factor));
  }
}

void tell_table_rows(Builder& builder, Implementation::Substitute substitute) {
  Kernel& kernel = builder.kernel();
  kernel.slicing.table_argument = static_cast<int32_t>(kernel.call.arguments.size());
  kernel.call.arguments.emplace_back(std::vector<int64_t>());
  kernel.implementation.substitute = substitute;
}

template <Reader kRead>
void describe_take(Builder& builder) {
  if (const ops::Lookup lookup = kRead(builder.arguments()); can_cut_table(builder, lookup)) {
    add_table_factors(builder, lookup, /*takes=*/true);
    tell_table_rows(builder, take<kRead>);
    builder.kernel().set_combiner(0, ir::Combiner::Sum);
    builder.kernel().implementation.accumulate = add_taken<kRead>;
  }
}

template <Reader kRead, Implementation::Accumulate kPutInto>
void describe_put(Builder& builder) {
  Kernel& kernel = builder.kernel();
  const ops::Lookup lookup = kRead(builder.arguments());
  const Tensor table = builder.tensor("self");
  const bool is_along_dim = builder.has("source");
  const char* name = is_along_dim ? "source" : "values";
  if (builder.operands(name).empty() || builder.tensor(name).dtype() != table.dtype() ||
      lookup.indices.empty()) {
    return;
  }
  tell_table_rows(builder, lower_put<kPutInto>);
  if (kernel.rule.combiners[0] == ir::Combiner::Sum) {
    kernel.implementation.accumulate = kPutInto;
  }
  if (!can_cut_table(builder, lookup) ||
      (builder.has("alpha") && !builder["alpha"].toScalar().equal(1))) {
    return;
  }
  const Tensor values = builder.tensor(name);
  const at::IntArrayRef given = values.sizes();
  const std::vector<int64_t> sizes = lookup.entry_sizes(table);
  if (is_along_dim ? given.equals(sizes) : at::is_expandable_to(given, sizes)) {
    add_table_factors(builder, lookup, /*takes=*/false);
  }
}

void describe_scatter(Builder& builder) {
  if (Kernel& kernel = builder.kernel(); kernel.rule.combiners[0] == ir::Combiner::Sum) {
    kernel.implementation.accumulate = scatter_add_into;
  }
}

}  // namespace

void add_lookups(Table& table) {
  table.extend({"index.Tensor", "_unsafe_index.Tensor"}, describe_take<by_indices>);
  table.extend({"index_select"}, describe_take<along_dim>);
  table.extend({"index_put", "_index_put_impl", "_unsafe_index_put"},
               describe_put<by_indices, index_put_into>);
  table.extend({"index_add"}, describe_put<along_dim, index_add_into>);
  table.extend({"index_copy"}, describe_put<along_dim, index_copy_into>);
  table.extend({"scatter_add", "scatter_reduce"}, describe_scatter);
}

}  // namespace wholebatch::rules
