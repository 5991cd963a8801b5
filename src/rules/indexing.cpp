// Operators that take or put elements by index.

#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include <limits>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using Labels = Builder::Labels;
using ir::Combiner;

/// Labels for the dimensions of index tensors start here, above those of `self`.
constexpr Builder::Label kFirstIndexLabel = 100;

bool is_mask_type(at::ScalarType dtype) { return dtype == at::kBool || dtype == at::kByte; }

/// The labels of `self` and of `self[indices]`, after labelling the indices themselves.
struct Indexed {
  Labels self;
  Labels taken;
};

std::optional<Indexed> label_indices(Builder& builder) {
  const Kernel& kernel = builder.kernel();
  const std::vector<int32_t> indices = builder.operands("indices");
  const ir::Geometry& self = builder.operand_geometry(builder.operand("self"));
  int rank = 0;
  for (const int32_t index : indices) {
    if (is_mask_type(kernel.call.operand_types[index].element.dtype)) {
      return std::nullopt;
    }
    rank = std::max(rank, builder.operand_geometry(index).rank());
  }
  if (indices.empty()) {
    return std::nullopt;
  }
  Labels broadcast = labels_except(rank);
  std::ranges::for_each(broadcast, [](Builder::Label& label) { label += kFirstIndexLabel; });

  Indexed labels{labels_except(self.rank()), {}};
  std::vector<bool> indexed(self.rank());
  for (const int32_t index : indices) {
    const ir::Shape& sizes = builder.operand_geometry(index).sizes;
    const Labels own(broadcast.end() - std::ssize(sizes), broadcast.end());
    const int32_t dim = kernel.call.operand_positions[index].item;
    builder.label_operand(index, own, true);
    indexed.at(dim) = true;
    labels.self[dim] = Builder::kWhole;
    // x[arange(B), y] takes row b from row b, so that dimension passes through.
    const auto counting = std::ranges::find(sizes, self.sizes[dim]);
    if (std::ranges::find(kernel.slicing.counters, index) != kernel.slicing.counters.end() &&
        counting != sizes.end()) {
      // In x[arange(B), arange(B)], the second is an index like any other.
      const Builder::Label label = own[counting - sizes.begin()];
      labels.self[dim] = std::ranges::count(labels.self, label) == 0 ? label : Builder::kWhole;
    }
  }
  for (int dim = 0; dim < self.rank(); ++dim) {
    if (!indexed[dim]) {
      labels.taken.push_back(dim);
    }
  }
  // The indices' dimensions replace the indexed ones if those are adjacent, and else come first.
  const int32_t first = kernel.call.operand_positions[indices.front()].item;
  const int32_t last = kernel.call.operand_positions[indices.back()].item;
  const bool adjacent = last - first + 1 == std::ssize(indices);
  labels.taken.insert(labels.taken.begin() + (adjacent ? first : 0), broadcast.begin(),
                      broadcast.end());
  return labels;
}

/// A counter may restart in each micro-batch only if the dimension that it indexes is cut too.
void keep_passing_counters(Builder& builder, const Labels& self) {
  Kernel& kernel = builder.kernel();
  std::erase_if(kernel.slicing.counters, [&](int32_t index) {
    const int32_t dim = kernel.call.operand_positions[index].item;
    return dim < 0 || self[dim] == Builder::kWhole;
  });
}

void index(Builder& builder) {
  if (const auto labels = label_indices(builder)) {
    builder.label_operand(builder.operand("self"), labels->self);
    builder.label_result(0, labels->taken);
    builder.looks_up();
    keep_passing_counters(builder, labels->self);
  }
}

void index_put(Builder& builder) {
  const auto labels = label_indices(builder);
  if (!labels) {
    return;
  }
  for (const int32_t values : builder.operands("values")) {
    Labels own = labels->taken;
    const int rank = builder.operand_geometry(values).rank();
    own.insert(own.begin(), std::max<int64_t>(0, rank - std::ssize(own)), Builder::kWhole);
    builder.label_operand(values, Labels(own.end() - rank, own.end()), true);
  }
  builder.label_operand(builder.operand("self"), labels->self);
  builder.label_result(0, labels->self,
                       builder.flag("accumulate") ? Combiner::Sum : Combiner::None);
  builder.kernel().slicing.addend = builder.operand("self");
  builder.looks_up();
  keep_passing_counters(builder, labels->self);
}

/// The labels of a tensor whose dimension "dim" runs over an index, and of the one that is indexed.
Indexed along_index(const Builder& builder) {
  const int rank = builder.operand_geometry(builder.operand("self")).rank();
  Indexed labels{labels_except(rank, builder.dims("dim", rank)), {}};
  labels.taken = labels.self;
  std::ranges::replace(labels.taken, Builder::kWhole, kFirstIndexLabel);
  return labels;
}

/// A vector of indices may also be a single one, with no dimension.
void label_index_vector(Builder& builder) {
  const int32_t index = builder.operand("index");
  builder.label_operand(index, Labels(builder.operand_geometry(index).rank(), kFirstIndexLabel));
}

void index_select(Builder& builder) {
  const Indexed labels = along_index(builder);
  // A counter over all of a dimension, as from repeat_interleave(1), takes row b from row b.
  std::vector<int32_t>& counters = builder.kernel().slicing.counters;
  if (builder.operand_geometry(builder.operand("self")).sizes != builder.result_geometry(0).sizes) {
    counters.clear();
  }
  builder.label_operand(builder.operand("self"), counters.empty() ? labels.self : labels.taken);
  label_index_vector(builder);
  builder.label_result(0, labels.taken);
  builder.looks_up();
  builder.copies_to_contiguous();
}

void gather(Builder& builder) {
  const Indexed labels = along_index(builder);
  builder.label_operand(builder.operand("self"), labels.self);
  builder.label_operand(builder.operand("index"), labels.taken);
  builder.label_result(0, labels.taken);
  builder.looks_up();
}

/// Writes `source` into `self` at an index that has its shape, or else one dimension.
Describe put(const char* source, bool index_is_vector, Combiner combiner) {
  return [=](Builder& builder) {
    const Indexed labels = along_index(builder);
    builder.label_operand(builder.operand("self"), labels.self);
    if (index_is_vector) {
      label_index_vector(builder);
    } else {
      builder.label_operand(builder.operand("index"), labels.taken);
    }
    if (builder.index(source) >= 0) {
      builder.label_operand(builder.operand(source), labels.taken);
    }
    builder.label_result(0, labels.self, combiner);
    builder.looks_up();
    if (combiner == Combiner::Sum) {
      builder.kernel().slicing.addend = builder.operand("self");
    }
  };
}

/// Which elements of "self" a scatter writes to, by their number of entries. That is a sum over the
/// entries. `like` is at least as large as the index.
at::Tensor count_entries(const Call& call, const at::Tensor& like) {
  return at::zeros_like(call.tensor("self"), at::kInt)
      .scatter_add(call.integer("dim"), call.tensor("index"), at::ones_like(like, at::kInt));
}

Returns expand_scatter_value(const Call& call) {
  const at::Tensor is_written = count_entries(call, call.tensor("index")).gt(0);
  return Stack{call.tensor("self").masked_fill(is_written, call["value"].toScalar())};
}

Combiner combiner_of(std::string_view reduce) {
  if (reduce == "amax" || reduce == "amin") {
    return reduce == "amax" ? Combiner::Max : Combiner::Min;
  }
  return reduce == "sum" ? Combiner::Sum : Combiner::None;
}

void scatter_reduce(Builder& builder) {
  const Combiner combiner = combiner_of(builder["reduce"].toStringRef());
  put("src", false, builder.flag("include_self") ? combiner : Combiner::None)(builder);
}

/// A mean is a sum and a count. Without `include_self`, what is written to starts from the
/// reduction's identity.
Returns lower_scatter_reduce(const Call& call, Tracer& /*tracer*/) {
  const at::Tensor self = call.tensor("self");
  const at::Tensor source = call.tensor("src");
  const bool is_mean = call["reduce"].toStringRef() == "mean";
  const std::string reduce = is_mean ? "sum" : call["reduce"].toStringRef();
  const Combiner combiner = combiner_of(reduce);
  const bool includes_self = call.flag("include_self");
  if (combiner == Combiner::None || (includes_self && !is_mean) || !self.is_floating_point() ||
      source.scalar_type() != self.scalar_type()) {
    return std::nullopt;
  }
  const int64_t dim = call.integer("dim");
  const at::Tensor index = call.tensor("index");
  const at::Tensor count = count_entries(call, source);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double identity =
      combiner == Combiner::Sum ? 0 : (combiner == Combiner::Max ? -kInfinity : kInfinity);
  const at::Tensor start = includes_self ? self : self.clone().masked_fill_(count.gt(0), identity);
  at::Tensor result = combiner == Combiner::Sum ? start.scatter_add(dim, index, source)
                                                : start.scatter_reduce(dim, index, source, reduce);
  if (is_mean) {
    result = result.div_(includes_self ? count.add(1) : count.clamp_min(1));
  }
  return Stack{call.op().schema().is_mutable() ? self.copy_(result) : result};
}

/// Index and source are matched in flat order, so only equal shapes pair their dimensions.
void put_flat(Builder& builder) {
  if (builder.flag("accumulate") &&
      builder.tensor("index").sizes() == builder.tensor("source").sizes()) {
    builder.pattern("index:. source:. -> +*");
    builder.kernel().slicing.addend = builder.operand("self");
  }
}

void searchsorted(Builder& builder) {
  builder.pattern(builder.tensor("sorted_sequence").dim() == 1
                      ? "self:. -> ."
                      : "sorted_sequence:._ sorter:._ self:.v -> .v");
  builder.copies_to_contiguous();
}

void add_embedding_rows(const at::Tensor& total, const Stack& arguments) {
  const at::Tensor grad = arguments[0].toTensor().reshape({-1, total.size(1)});
  const int64_t padding = arguments[3].toInt();
  // The padding row takes no gradient. Putting it back is cheaper than masking every other row.
  const at::Tensor saved = padding >= 0 ? total[padding].clone() : at::Tensor();
  const at::Tensor rows = arguments[1].toTensor().reshape(-1);
  if (total.is_cpu()) {
    total.index_add_(0, rows, grad);
  } else {  // There `index_add_` adds in any order. This sorts the rows first.
    at::Tensor target = total;
    at::_index_put_impl_(target, {rows.to(at::kLong)}, grad, /*accumulate=*/true, /*unsafe=*/true);
  }
  if (saved.defined()) {
    total[padding].copy_(saved);
  }
}

void embedding_backward(Builder& builder) {
  if (!builder.flag("scale_grad_by_freq")) {
    builder.pattern("grad_output:._ indices:. -> +__");
    builder.kernel().implementation.accumulate = add_embedding_rows;
  }
  builder.copies_to_contiguous();
}

}  // namespace

void add_indexing(Table& table) {
  for (const char* name : {"index.Tensor", "_unsafe_index.Tensor"}) {
    table[name] = {.describe = index, .looks_for_counters = true};
  }
  for (const char* name : {"index_put", "_index_put_impl", "_unsafe_index_put"}) {
    table[name] = {.describe = index_put, .looks_for_counters = true};
  }
  table["index_select"] = {.describe = index_select, .looks_for_counters = true};
  table.rule({"gather"}, gather);
  table.rule({"scatter"}, put("src", false, Combiner::None));
  table["scatter.value"] = {.describe = put("src", false, Combiner::None),
                            .expand = expand_scatter_value};
  table["scatter_reduce"] = {.describe = scatter_reduce, .lower = lower_scatter_reduce};
  table.rule({"scatter_add"}, put("src", false, Combiner::Sum));
  table.rule({"index_copy", "index_fill", "index_reduce"}, put("source", true, Combiner::None));
  table.rule({"index_add"}, put("source", true, Combiner::Sum));
  table.rule({"take"}, "index:. -> .");
  table.rule({"put"}, put_flat);
  table.rule({"searchsorted"}, searchsorted);
  table.rule({"bucketize", "isin"}, "0:. -> .");
  table.lower({"_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"}, decompose);
  table.rule({"embedding"}, "indices:. -> ._");
  table.rule({"embedding_dense_backward"}, embedding_backward);
}

}  // namespace wholebatch::rules
