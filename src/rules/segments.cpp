// Sums over segments of entries: bags of embeddings, `segment_reduce`, and the rows of a sparse
// matrix. Each is lowered to lookups, and so is cut along its entries. See Note [Lookups].

#include <ATen/OpMathType.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <span>

#include "aten/internals.h"
#include "kernels/add_lookups.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;
using Sizes = std::vector<int64_t>;

Sizes with_rows(int64_t rows, at::IntArrayRef others) {
  Sizes sizes{rows};
  sizes.insert(sizes.end(), others.begin(), others.end());
  return sizes;
}

Tensor widened(const Tensor& tensor) {
  return cast(tensor, at::toOpMathType(tensor.scalar_type()));
}

/// A vector that broadcasts along the first dimension of `like`.
Tensor as_column(const Tensor& vector, const Tensor& like) {
  return vector.reshape(with_rows(vector.numel(), Sizes(like.dim() - 1, 1)));
}

/// For each of so many entries, the segment that it lies in. It is made in pieces if it is large.
Tensor segment_of_each(const Tensor& ends, int64_t entries) {
  return at::searchsorted(ends, at::arange(entries, ends.options()), /*out_int32=*/false,
                          /*right=*/true);
}

/// Runs of entries that follow each other, and cover them all.
class Segments {
 public:
  enum class Given : uint8_t { Starts, Bounds, Lengths };

  /// Nothing unless `given` describes such runs along the first dimension of `cut`.
  static std::optional<Segments> read(const Call& call, Tracer& tracer, const Tensor& given,
                                      Given kind, const Tensor& cut) {
    const int64_t entries = cut.size(0);
    if (given.dim() != 1 || given.numel() < (kind == Given::Bounds ? 2 : 1) || given.is_meta() ||
        entries == 0 || (given.scalar_type() != at::kLong && given.scalar_type() != at::kInt)) {
      return std::nullopt;
    }
    const int64_t rows = std::max<int64_t>(1, tracer.batch_rows(cut));
    tracer.give_data(given, call);
    const KernelScope scope;
    Tensor bounds = given.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/true);
    if (kind != Given::Bounds) {
      bounds = kind == Given::Starts ? at::cat({bounds, bounds.new_full({1}, entries)})
                                     : at::cat({bounds.new_zeros({1}), bounds.cumsum(0)});
    }
    const std::span all(bounds.const_data_ptr<int64_t>(), bounds.numel());
    if (all.front() != 0 || all.back() != entries || !std::ranges::is_sorted(all)) {
      return std::nullopt;
    }
    const auto differs = [&](int64_t start, int64_t end) { return end - start != all[1]; };
    Segments segments;
    segments.given_ = given;
    segments.ends_ = bounds.slice(0, 1).to(given.device());
    segments.entries_ = entries;
    if (segments.count() % rows == 0 && std::ranges::adjacent_find(all, differs) == all.end()) {
      segments.length_ = all[1];
    }
    return segments;
  }

  int64_t count() const { return ends_.numel(); }
  Tensor of_each_entry() const { return segment_of_each(ends_, entries_); }

  /// These two give `add_lookups` its entries: the segment of each, and any other vector.
  ops::OptionalTensor as_index() const {
    return length_ > 0 ? ops::OptionalTensor() : of_each_entry();
  }
  Tensor as_entries(const Tensor& vector) const {
    return length_ > 0 ? vector.reshape({count(), length_}) : vector;
  }

  /// With a row for each segment, and the batch if they were split.
  Tensor zeros(at::IntArrayRef others, at::TensorOptions options) const {
    const Tensor like =
        given_.narrow(0, 0, count()).view(with_rows(count(), Sizes(others.size(), 1)));
    return at::zeros_like(like.expand(with_rows(count(), others)), options,
                          at::MemoryFormat::Contiguous);
  }

  /// From a row for each entry to one for each segment.
  Tensor sum(const Tensor& entries) const {
    const at::IntArrayRef others = entries.sizes().slice(1);
    if (length_ > 0) {  // The batch passes through.
      return entries.reshape(with_rows(count(), with_rows(length_, others))).sum(1);
    }
    return zeros(others, entries.options()).index_add(0, of_each_entry(), entries);
  }

  /// The other way.
  Tensor repeat(const Tensor& segments) const {
    if (length_ == 0) {
      return segments.index_select(0, of_each_entry());
    }
    const at::IntArrayRef others = segments.sizes().slice(1);
    return segments.unsqueeze(1)
        .expand(with_rows(count(), with_rows(length_, others)))
        .reshape(with_rows(entries_, others));
  }

  Tensor lengths() const {
    const KernelScope scope;
    return ends_.diff(1, 0, ends_.new_zeros({1}));
  }

 private:
  Tensor given_;
  Tensor ends_;
  int64_t entries_ = 0;
  /// Zero unless all have one length, and none lies in two rows of the batch.
  int64_t length_ = 0;
};

constexpr int64_t kSumMode = 0;
constexpr int64_t kMeanMode = 1;

/// Nothing for a mode that is not a sum, and for a call that is faulty. `count` is that of the
/// bags.
std::optional<Segments> bags_of(const Call& call, Tracer& tracer, int64_t count) {
  const Tensor indices = call.tensor("indices");
  const Tensor offsets = call.tensor("offsets");
  const int64_t mode = call.integer("mode");
  if (indices.dim() != 1 || indices.dtype() != offsets.dtype() ||
      indices.device() != offsets.device() || (mode != kSumMode && mode != kMeanMode)) {
    return std::nullopt;
  }
  const auto kind = offsets.numel() > count ? Segments::Given::Bounds : Segments::Given::Starts;
  return Segments::read(call, tracer, offsets, kind, indices);
}

ops::OptionalTensor scales_of(const Call& call, const Segments& bags) {
  return call.has("per_sample_weights")
             ? bags.as_entries(widened(call.tensor("per_sample_weights")))
             : ops::OptionalTensor();
}

Returns lower_bags(const Call& call, Tracer& tracer) {
  const Tensor weight = call.tensor("weight");
  const Tensor indices = call.tensor("indices");
  const bool is_mean = call.integer("mode") == kMeanMode;
  const auto scales = call.optional_tensor("per_sample_weights");
  if (weight.dim() != 2 || !weight.is_floating_point() || weight.numel() == 0 ||
      (scales &&
       (is_mean || scales->sizes() != indices.sizes() || scales->dtype() != weight.dtype()))) {
    return std::nullopt;
  }
  const auto bags = bags_of(
      call, tracer, call.tensor("offsets").numel() - (call.flag("include_last_offset") ? 1 : 0));
  if (!bags) {
    return std::nullopt;
  }
  const int64_t padding = call.integer("padding_idx");
  const Tensor sizes =
      padding < 0 ? bags->lengths() : bags->sum(cast(indices.ne(padding), at::kLong));
  const Tensor zeros =
      bags->zeros({weight.size(1)}, weight.options().dtype(at::toOpMathType(weight.scalar_type())));
  Tensor sums = ops::add_lookups(zeros, bags->as_index(), weight, bags->as_entries(indices),
                                 scales_of(call, *bags), /*to_padding=*/-1, padding);
  sums = is_mean ? sums / sizes.clamp_min(1).unsqueeze(1) : sums;
  const at::ScalarType dtype = indices.scalar_type();
  return Stack{cast(sums, weight.scalar_type()), cast(bags->of_each_entry(), dtype),
               cast(sizes, dtype), at::zeros({bags->count()}, indices.options())};
}

Returns lower_bags_backward(const Call& call, Tracer& tracer) {
  const Tensor grad = call.tensor("grad");
  const auto bags = call.flag("sparse") || call.flag("scale_grad_by_freq")
                        ? std::nullopt
                        : bags_of(call, tracer, grad.size(0));
  if (!bags) {
    return std::nullopt;
  }
  Tensor each = widened(grad);
  if (call.integer("mode") == kMeanMode) {
    each = each / call.tensor("bag_size").narrow(0, 0, bags->count()).clamp_min(1).unsqueeze(1);
  }
  const Tensor sums =
      ops::add_lookups(each.new_zeros({call.integer("num_weights"), each.size(1)}),
                       bags->as_entries(call.tensor("indices")), each, bags->as_index(),
                       scales_of(call, *bags), /*to_padding=*/call.integer("padding_idx"));
  return Stack{cast(sums, grad.scalar_type())};
}

Returns lower_bag_weights_backward(const Call& call, Tracer& tracer) {
  const Tensor grad = call.tensor("grad");
  const auto bags = bags_of(call, tracer, grad.size(0));
  if (!bags) {
    return std::nullopt;
  }
  const Tensor indices = call.tensor("indices");
  const Tensor rows = widened(at::embedding(call.tensor("weight"), indices));
  const Tensor sums = (rows * bags->repeat(grad)).sum(1);
  return Stack{
      cast(sums.masked_fill(indices.eq(call.integer("padding_idx")), 0), grad.scalar_type())};
}

bool reduces_by_mean(const Call& call) { return call["reduce"].toStringRef() == "mean"; }

/// Nothing unless the call takes sums or means along the first dimension.
std::optional<Segments> segments_of(const Call& call, Tracer& tracer) {
  const Tensor data = call.tensor("data");
  const bool has_offsets = call.has("offsets");
  if ((call["reduce"].toStringRef() != "sum" && !reduces_by_mean(call)) || call.has("indices") ||
      call.has("initial") || has_offsets == call.has("lengths") || !data.is_floating_point() ||
      data.dim() == 0 || data.numel() == 0 || call.integer("axis") != 0) {
    return std::nullopt;
  }
  return Segments::read(call, tracer, call.tensor(has_offsets ? "offsets" : "lengths"),
                        has_offsets ? Segments::Given::Bounds : Segments::Given::Lengths, data);
}

Returns lower_segment_reduce(const Call& call, Tracer& tracer) {
  const auto segments = segments_of(call, tracer);
  if (!segments) {
    return std::nullopt;
  }
  const Tensor data = call.tensor("data");
  const Tensor sums = segments->sum(widened(data));
  return Stack{cast(reduces_by_mean(call) ? sums / as_column(segments->lengths(), sums) : sums,
                    data.scalar_type())};
}

Returns lower_segment_reduce_backward(const Call& call, Tracer& tracer) {
  const auto segments = segments_of(call, tracer);
  if (!segments) {
    return std::nullopt;
  }
  const Tensor grad = call.tensor("grad");
  const Tensor each = reduces_by_mean(call) ? grad / as_column(segments->lengths(), grad) : grad;
  return Stack{segments->repeat(each).clone(at::MemoryFormat::Contiguous)};
}

/// Undefined unless the first is a sparse matrix of single numbers, and the second a dense one.
Tensor sparse_product(const Tensor& sparse, const Tensor& dense) {
  const at::Layout layout = sparse.layout();
  const at::ScalarType dtype = dense.scalar_type();
  if ((layout != at::kSparse && layout != at::kSparseCsr && layout != at::kSparseCsc) ||
      !is_strided(dense) || sparse.dim() != 2 || dense.dim() != 2 || dense.is_meta() ||
      (dtype != at::kFloat && dtype != at::kDouble) || sparse.scalar_type() != dtype ||
      sparse.device() != dense.device() || sparse.size(1) != dense.size(0)) {
    return {};
  }
  Tensor rows;
  Tensor columns;
  Tensor values;
  {
    const KernelScope scope;
    values = layout == at::kSparse ? sparse._values() : sparse.values();
    std::tie(rows, columns) = layout == at::kSparse
                                  ? std::pair(sparse._indices()[0], sparse._indices()[1])
                                  : at::sparse_csr::getCompressedPlainIndices(sparse);
  }
  if (values.dim() != 1 || values.numel() == 0 || dense.numel() == 0) {
    return {};
  }
  if (layout != at::kSparse) {
    rows = segment_of_each(rows.slice(0, 1), values.numel());
  }
  if (layout == at::kSparseCsc) {
    std::swap(rows, columns);
  }
  // The rows of a graph's adjacency matrix are its columns, and so keep their axis.
  const Tensor zeros = sparse.size(0) == sparse.size(1)
                           ? at::zeros_like(dense, at::MemoryFormat::Contiguous)
                           : dense.new_zeros({sparse.size(0), dense.size(1)});
  return ops::add_lookups(zeros, rows, dense, columns, values);
}

Returns lower_sparse_mm(const Call& call, Tracer& /*tracer*/) {
  const Tensor product = sparse_product(call.tensor("self"), call.tensor("mat2"));
  return product.defined() ? Returns(Stack{product}) : std::nullopt;
}

Returns lower_sparse_addmm(const Call& call, Tracer& /*tracer*/) {
  const Tensor self = call.tensor("self");
  const Tensor dense = call.tensor("mat2");
  const bool adds = !call["beta"].toScalar().equal(0);
  if (!is_strided(self) || self.dtype() != dense.dtype() || call.op().schema().is_mutable() ||
      dense.dim() != 2 || !self.sizes().equals({call.tensor("mat1").size(0), dense.size(1)})) {
    return std::nullopt;
  }
  Tensor product = sparse_product(call.tensor("mat1"), dense);
  if (!product.defined()) {
    return std::nullopt;
  }
  const at::Scalar alpha = call["alpha"].toScalar();
  product = alpha.equal(1) ? product : product * alpha;
  return Stack{adds ? product.add(self, call["beta"].toScalar()) : product};
}

void accumulate_lookups(const Tensor& total, const Stack& arguments) {
  const auto optional = [&](size_t index) { return arguments[index].toOptional<Tensor>(); };
  ops::add_lookups_into(total, optional(1), arguments[2].toTensor(), optional(3), optional(4),
                        arguments[5].toInt(), arguments[6].toInt());
}

void describe_lookups(Builder& builder) {
  Kernel& kernel = builder.kernel();
  const bool has_targets = builder.has("to");
  if (!has_targets) {
    builder.pattern("self:b_ source:b_ scales:b_ -> b_");
  } else if (!builder.has("source")) {
    builder.pattern("to:b_ table:b_ scales:b_ -> +__");
  } else {
    builder.pattern("to:e source:e scales:e -> +__");
    builder.looks_up();
  }
  if (has_targets) {
    kernel.slicing.addend = 0;
    kernel.implementation.accumulate = accumulate_lookups;
  }
  kernel.slicing.can_widen = false;  // It sums in a wide type as it is.
  const int32_t index = builder.operand(has_targets ? "to" : "source");
  const int64_t entries = builder.operand_geometry(index).numel();
  const ir::Geometry& total = builder.result_geometry(0);
  kernel.flops = 2.0 * static_cast<double>(entries * total.sizes[1]);
  const bool is_on_cpu = kernel.elements[0].device.is_cpu();
  const bool copies = !is_on_cpu || builder.operand_geometry(index).itemsize < 8;
  kernel.operands[index].workspace = copies ? 2 * entries * int64_t{sizeof(int64_t)} : 0;
  kernel.fixed_workspace =
      is_on_cpu ? 0
                : 3 * std::min(ops::kLookupChunkBytes, entries * total.sizes[1] * total.itemsize);
  builder.copies_to_contiguous();
}

}  // namespace

void add_segments(Table& table) {
  table.rule({"add_lookups"}, describe_lookups);
  // Where they are not lowered, the shapes of what they save depend on the device and the mode.
  for (const char* name : {"_embedding_bag", "_embedding_bag_forward_only"}) {
    table[name] = {.lower = lower_bags, .runs_at_once = true};
  }
  table.lower({"_embedding_bag_backward"}, lower_bags_backward);
  table.lower({"_embedding_bag_per_sample_weights_backward"}, lower_bag_weights_backward);
  table.lower({"segment_reduce"}, lower_segment_reduce);
  table.lower({"_segment_reduce_backward"}, lower_segment_reduce_backward);
  table["mm."].lower_sparse = lower_sparse_mm;
  table["addmm."].lower_sparse = table["_sparse_addmm"].lower_sparse = lower_sparse_addmm;
}

}  // namespace wholebatch::rules
