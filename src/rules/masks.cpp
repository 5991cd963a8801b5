// Operators whose shapes depend on a mask. The mask alone is computed at once, and its positions
// become the entries of a lookup. See Note [Lookups].

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/index.h>
#include <ATen/ops/nonzero.h>

#include "aten/internals.h"
#include "aten/storage.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;
using Indices = c10::List<std::optional<Tensor>>;

bool is_mask(const Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kBool && tensor.dim() > 0 &&
         !tensor.is_meta();
}

/// Whether these dimensions can be viewed as one.
bool are_joined(const Tensor& tensor, int64_t first, int64_t count) {
  for (int64_t dim = first; dim + 1 < first + count; ++dim) {
    if (tensor.stride(dim) != tensor.stride(dim + 1) * tensor.size(dim + 1)) {
      return false;
    }
  }
  return true;
}

/// `self[indices]` with positions for masks. `self` is a view in which a mask's dimensions are one
/// where they can be, since its positions then take less memory.
struct Unmasked {
  Tensor self;
  Indices indices;
};

/// Nothing if there is no mask, or one that does not fit.
std::optional<Unmasked> unmask(const Call& call, Tracer& tracer) {
  std::vector<Tensor> items;
  for (const c10::IValue& item : call["indices"].toListRef()) {
    items.push_back(item.isTensor() ? item.toTensor() : Tensor());
  }
  Unmasked result{call.tensor("self"), Indices()};
  if (std::ranges::none_of(items, is_mask) || result.self.numel() == 0) {
    return std::nullopt;
  }
  for (const Tensor& item : items) {
    const auto dim = static_cast<int64_t>(result.indices.size());
    if (!is_mask(item)) {
      if (item.defined() && item.element_size() == 1) {
        return std::nullopt;
      }
      result.indices.push_back(item.defined() ? std::optional(item) : std::nullopt);
      continue;
    }
    if (dim + item.dim() > result.self.dim() ||
        item.sizes() != result.self.sizes().slice(dim, item.dim())) {
      return std::nullopt;
    }
    const bool joins = are_joined(result.self, dim, item.dim());
    result.self = joins ? result.self.flatten(dim, dim + item.dim() - 1) : result.self;
    tracer.give_data(item, call);
    const KernelScope scope;
    for (const Tensor& positions : at::nonzero(joins ? item.reshape(-1) : item).unbind(1)) {
      result.indices.push_back(positions);
    }
  }
  return result;
}

Returns lower_index(const Call& call, Tracer& tracer) {
  const std::optional<Unmasked> unmasked = unmask(call, tracer);
  return unmasked ? Returns(Stack{at::index(unmasked->self, unmasked->indices)}) : std::nullopt;
}

/// x[mask] = number has a shape that does not depend on the mask.
Returns lower_masked_fill(const Call& call) {
  const auto indices = call["indices"].toListRef();
  const Tensor self = call.tensor("self");
  const Tensor values = call.tensor("values");
  if (indices.size() != 1 || !indices[0].isTensor() || call.flag("accumulate") ||
      values.dim() != 0 || values.scalar_type() != self.scalar_type()) {
    return std::nullopt;
  }
  Tensor mask = indices[0].toTensor();
  if (!mask.defined() || mask.scalar_type() != at::kBool || mask.device() != self.device() ||
      mask.dim() > self.dim() || mask.sizes() != self.sizes().slice(0, mask.dim())) {
    return std::nullopt;
  }
  while (mask.dim() < self.dim()) {
    mask = mask.unsqueeze(-1);
  }
  const bool in_place = call.op().schema().is_mutable();
  return Stack{(in_place ? self : self.clone()).masked_fill_(mask, values)};
}

Returns lower_index_put(const Call& call, Tracer& tracer) {
  if (Returns filled = lower_masked_fill(call)) {
    return filled;
  }
  const std::optional<Unmasked> unmasked = unmask(call, tracer);
  if (!unmasked) {
    return std::nullopt;
  }
  const Tensor self = call.tensor("self");
  const Tensor values = call.tensor("values");
  if (call.op().schema().is_mutable()) {
    unmasked->self.index_put_(unmasked->indices, values, call.flag("accumulate"));
    return Stack{self};
  }
  return Stack{unmasked->self.index_put(unmasked->indices, values, call.flag("accumulate"))
                   .view(self.sizes())};
}

/// The mask at the shape that it has in common with "self", less the last dimensions along which it
/// only repeats: it selects whole rows of those. Undefined if the two do not broadcast.
Tensor mask_of_rows(const Call& call, std::vector<int64_t>& sizes) {
  const Tensor self = call.tensor("self");
  Tensor mask = call.tensor("mask");
  if (!is_mask(mask) || mask.device() != self.device() || self.numel() == 0 || mask.numel() == 0 ||
      !at::are_expandable(self.sizes(), mask.sizes())) {
    return {};
  }
  sizes = at::infer_size(self.sizes(), mask.sizes());
  mask = mask.expand(sizes);
  while (mask.dim() > 1 && (mask.stride(-1) == 0 || mask.size(-1) == 1)) {
    mask = mask.select(-1, 0);
  }
  return mask;
}

Returns lower_masked_select(const Call& call, Tracer& /*tracer*/) {
  std::vector<int64_t> sizes;
  const Tensor mask = mask_of_rows(call, sizes);
  if (!mask.defined()) {
    return std::nullopt;
  }
  return Stack{at::index(call.tensor("self").expand(sizes), {mask}).reshape(-1)};
}

Returns lower_masked_scatter(const Call& call, Tracer& tracer) {
  const Tensor self = call.tensor("self");
  const Tensor source = call.tensor("source");
  const bool in_place = call.op().schema().is_mutable();
  std::vector<int64_t> sizes;
  const Tensor mask = mask_of_rows(call, sizes);
  if (!mask.defined() || source.dtype() != self.dtype() || source.device() != self.device() ||
      (in_place &&
       (!self.sizes().equals(sizes) || at::has_internal_overlap(self) == at::MemOverlap::Yes))) {
    return std::nullopt;
  }
  tracer.give_data(mask, call);
  std::vector<int64_t> row_sizes(sizes.begin() + mask.dim() - 1, sizes.end());
  {
    const KernelScope scope;
    row_sizes[0] = mask.count_nonzero().item<int64_t>();
  }
  const int64_t count = c10::multiply_integers(row_sizes);
  TORCH_CHECK(count <= source.numel(), "Number of elements of source < number of ones in mask");
  const Tensor target = in_place ? self : self.expand(sizes).clone(at::MemoryFormat::Contiguous);
  const Tensor all = id_of(source.storage()) == id_of(target.storage()) ? source.clone() : source;
  target.index_put_({mask}, all.reshape(-1).narrow(0, 0, count).view(row_sizes));
  return Stack{target};
}

Returns lower_nonzero(const Call& call, Tracer& /*tracer*/) {
  const Tensor self = call.tensor("self");
  return self.element_size() == 1 ? std::nullopt : Returns(Stack{at::nonzero(self.ne(0))});
}

}  // namespace

void add_masks(Table& table) {
  table.lower({"index.Tensor"}, lower_index);
  table.lower({"index_put", "_index_put_impl", "_unsafe_index_put"}, lower_index_put);
  table.lower({"masked_select"}, lower_masked_select);
  table.lower({"masked_scatter"}, lower_masked_scatter);
  table.lower({"masked_scatter_backward"}, decompose);
  table["nonzero"] = {.lower = lower_nonzero, .reads_mask = true};
}

}  // namespace wholebatch::rules
