#include "kernels/add_lookups.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/arange.h>
#include <torch/library.h>

#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;

/// The rows of one side, by entry.
struct Side {
  Side(const OptionalTensor& given, const Tensor& entries, int64_t padding_row)
      : index(present(given) ? given.value().reshape(-1).to(at::kLong).contiguous() : Tensor()),
        length(entries.size(-1)),
        padding(padding_row) {}

  Tensor slice(int64_t first, int64_t count, at::Device device) const {
    return index.defined()
               ? index.narrow(0, first, count)
               : at::arange(first, first + count, at::TensorOptions(device).dtype(at::kLong))
                     .floor_divide_(length);
  }

  Tensor index;
  int64_t length;
  int64_t padding;
};

/// Each thread has rows of the total to itself, so the order of the sums is fixed.
template <class T, class Sum = at::opmath_type<T>>
void add_on_cpu(const Tensor& total, const Side& to, const Tensor& table, const Side& from,
                const Tensor& scales, int64_t count) {
  const auto data_of = [](const Side& side) {
    return side.index.defined() ? side.index.const_data_ptr<int64_t>() : nullptr;
  };
  const int64_t* to_rows = data_of(to);
  const int64_t* from_rows = data_of(from);
  const Sum* factors = scales.defined() ? scales.const_data_ptr<Sum>() : nullptr;
  auto sums = total.accessor<Sum, 2>();
  const auto rows = table.accessor<const T, 2>();
  const int64_t width = table.size(1);
  const int64_t height = total.size(0);
  const bool is_dense = total.stride(1) == 1 && table.stride(1) == 1;
  at::parallel_for(0, height, count * width < kGrain ? height : 1, [&](int64_t begin, int64_t end) {
    for (int64_t entry = 0; entry < count; ++entry) {
      const int64_t target = to_rows != nullptr ? to_rows[entry] : entry / to.length;
      const int64_t source = from_rows != nullptr ? from_rows[entry] : entry / from.length;
      TORCH_CHECK(0 <= target && target < height && 0 <= source && source < rows.size(0),
                  "an index is out of range, at entry ", entry);
      if (target < begin || target >= end || target == to.padding || source == from.padding) {
        continue;
      }
      const Sum factor = factors != nullptr ? factors[entry] : 1;
      const auto add = [&](auto sum, auto row) {
        for (int64_t i = 0; i < width; ++i) {
          sum[i] += factor * static_cast<Sum>(row[i]);
        }
      };
      is_dense ? add(sums[target].data(), rows[source].data()) : add(sums[target], rows[source]);
    }
  });
}

void add_in_chunks(Tensor total, const Side& to, const Tensor& table, const Side& from,
                   const Tensor& scales, int64_t count) {
  const int64_t most =
      std::max<int64_t>(1, kLookupChunkBytes / (table.size(1) * total.element_size()));
  for (int64_t first = 0; first < count; first += most) {
    const int64_t size = std::min(most, count - first);
    const Tensor targets = to.slice(first, size, total.device());
    const Tensor sources = from.slice(first, size, total.device());
    const Tensor rows = table.index_select(0, sources).to(total.scalar_type());
    if (scales.defined()) {
      rows.mul_(scales.narrow(0, first, size).unsqueeze(1));
    }
    if (to.padding >= 0 || from.padding >= 0) {
      rows.masked_fill_(targets.eq(to.padding).logical_or_(sources.eq(from.padding)).unsqueeze(1),
                        0);
    }
    // Unlike `index_add_`, this adds in a fixed order.
    at::_index_put_impl_(total, {targets}, rows, /*accumulate=*/true);
  }
}

Tensor add_lookups_kernel(const Tensor& self, const OptionalTensor& to, const Tensor& table,
                          const OptionalTensor& from, const OptionalTensor& scales,
                          int64_t to_padding, int64_t from_padding) {
  const Tensor total = self.clone(at::MemoryFormat::Contiguous);
  if (!self.is_meta()) {
    add_lookups_into(total, to, table, from, scales, to_padding, from_padding);
  }
  return total;
}

}  // namespace

void add_lookups_into(const Tensor& total, const OptionalTensor& to, const Tensor& table,
                      const OptionalTensor& from, const OptionalTensor& scales, int64_t to_padding,
                      int64_t from_padding) {
  const Tensor& entries = present(to) ? to.value() : from.value();
  const auto fits = [&](const OptionalTensor& given) {
    return !present(given) || given->sizes() == entries.sizes();
  };
  TORCH_CHECK(total.dim() == 2 && table.dim() == 2 && total.size(1) == table.size(1) &&
                  fits(from) && fits(scales) && entries.dim() > 0,
              "wholebatch::add_lookups: the shapes do not match");
  if (entries.numel() == 0 || table.size(1) == 0) {
    return;
  }
  const Side targets(to, entries, to_padding);
  const Side sources(from, entries, from_padding);
  const Tensor factors = present(scales) ? scales.value().reshape(-1).contiguous() : Tensor();
  if (!total.is_cpu()) {
    add_in_chunks(total, targets, table, sources, factors, entries.numel());
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, table.scalar_type(), "add_lookups",
      [&] { add_on_cpu<scalar_t>(total, targets, table, sources, factors, entries.numel()); });
}

Tensor add_lookups(const Tensor& self, const OptionalTensor& to, const Tensor& table,
                   const OptionalTensor& from, const OptionalTensor& scales, int64_t to_padding,
                   int64_t from_padding) {
  static const auto op = find_op("wholebatch::add_lookups", add_lookups_kernel);
  return op.call(self, to, table, from, scales, to_padding, from_padding);
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def(
      "add_lookups(Tensor self, Tensor? to, Tensor table, Tensor? source, Tensor? scales, "
      "int to_padding, int from_padding) -> Tensor");
  library.impl("add_lookups", c10::DispatchKey::CompositeExplicitAutograd, add_lookups_kernel);
}

}  // namespace wholebatch::ops
