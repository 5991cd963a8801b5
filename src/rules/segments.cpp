// Sums over segments of entries: bags of embeddings, `segment_reduce`, and the rows of a sparse
// matrix. Each is lowered to lookups, and so is cut along its entries. See Note [Lookups].

#include <ATen/OpMathType.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <span>

#include "aten/internals.h"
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

  /// From a row for each entry to one for each segment.
  Tensor sum(const Tensor& entries) const {
    const at::IntArrayRef others = entries.sizes().slice(1);
    if (length_ > 0) {  // The batch passes through.
      return entries.reshape(with_rows(count(), with_rows(length_, others))).sum(1);
    }
    // The segments are the batch if they were split.
    const Tensor like = as_column(given_.narrow(0, 0, count()), entries);
    const Tensor zeros = at::zeros_like(like.expand(with_rows(count(), others)), entries.options(),
                                        at::MemoryFormat::Contiguous);
    return zeros.index_add(0, of_each_entry(), entries);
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

/// The rows, one for each index, times their weights and less the padding.
Tensor weighted(const Call& call, Tensor rows) {
  if (call.has("per_sample_weights")) {
    rows = rows * call.tensor("per_sample_weights").unsqueeze(1);
  }
  const int64_t padding = call.integer("padding_idx");
  return padding < 0 ? rows : rows.masked_fill(call.tensor("indices").eq(padding).unsqueeze(1), 0);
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
  Tensor sums = bags->sum(weighted(call, widened(at::embedding(weight, indices))));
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
  const Tensor sums = at::embedding_dense_backward(
      weighted(call, bags->repeat(each)), call.tensor("indices"), call.integer("num_weights"),
      /*padding_idx=*/-1, /*scale_grad_by_freq=*/false);
  return Stack{cast(sums, grad.scalar_type())};
}

Returns lower_bag_weights_backward(const Call& call, Tracer& tracer) {
  const Tensor grad = call.tensor("grad");
  const auto bags = bags_of(call, tracer, grad.size(0));
  if (!bags) {
    return std::nullopt;
  }
  const Tensor rows = weighted(call, at::embedding(call.tensor("weight"), call.tensor("indices")));
  return Stack{cast((widened(rows) * bags->repeat(grad)).sum(1), grad.scalar_type())};
}

bool takes_mean(const Call& call) { return call["reduce"].toStringRef() == "mean"; }

/// Nothing unless the call takes sums or means along the first dimension.
std::optional<Segments> segments_of(const Call& call, Tracer& tracer) {
  const Tensor data = call.tensor("data");
  const bool has_offsets = call.has("offsets");
  if ((call["reduce"].toStringRef() != "sum" && !takes_mean(call)) || call.has("indices") ||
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
  return Stack{cast(takes_mean(call) ? sums / as_column(segments->lengths(), sums) : sums,
                    data.scalar_type())};
}

Returns lower_segment_reduce_backward(const Call& call, Tracer& tracer) {
  const auto segments = segments_of(call, tracer);
  if (!segments) {
    return std::nullopt;
  }
  const Tensor grad = call.tensor("grad");
  const Tensor each = takes_mean(call) ? grad / as_column(segments->lengths(), grad) : grad;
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
  return zeros.index_add(0, rows, dense.index_select(0, columns) * values.unsqueeze(1));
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

}  // namespace

void add_segments(Table& table) {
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
