#include "kernels/lookup.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <numeric>
#include <ranges>
#include <span>

namespace wholebatch::ops {
namespace {

using at::Tensor;
using Indices = c10::List<std::optional<Tensor>>;

/// One of a table's indexed dimensions, with its index.
class Dimension {
 public:
  Dimension(const Tensor& piece, const Lookup& lookup, size_t which)
      : size_(piece.size(lookup.dims[which])),
        may_throw_(lookup.indices[which].is_cpu()),
        index_(lookup.indices[which].reshape(-1).cpu()),
        data_(index_.const_data_ptr()),
        stride_(index_.stride(0)),
        is_long_(index_.scalar_type() == at::kLong) {
    constexpr size_t kWords = 5;
    for (size_t word = 0; word < lookup.table_rows.size(); word += kWords) {
      const auto words = std::span(lookup.table_rows).subspan(word, kWords);
      if (const int64_t inner = words[2]; words[0] == lookup.dims[which]) {
        cuts_.push_back({words[1] * inner, words[3] * inner, words[4] * inner});
      }
    }
    for (const Cut& cut : std::views::reverse(cuts_)) {
      size_ = size_ / cut.length * cut.period;
    }
    least_ = lookup.allows_negative ? -size_ : 0;
    if (const Tensor& index = lookup.indices[which]; !may_throw_) {
      at::_assert_async((index.ge(least_) & index.lt(size_)).all(), "index out of bounds");
    }
  }

  /// Where the entry lies in the piece. Negative if it lies outside.
  int64_t place(int64_t entry) const {
    int64_t place = is_long_ ? static_cast<const int64_t*>(data_)[entry * stride_]
                             : static_cast<const int32_t*>(data_)[entry * stride_];
    if (place < least_ || place >= size_) {
      TORCH_CHECK_INDEX(!may_throw_, "index ", place,
                        " is out of bounds for a dimension with size ", size_);
      return -1;
    }
    place += place < 0 ? size_ : 0;
    for (const Cut& cut : cuts_) {
      const int64_t block = place < cut.period ? 0 : place / cut.period;
      const int64_t within = place - block * cut.period - cut.first;
      if (within < 0 || within >= cut.length) {
        return -1;
      }
      place = block * cut.length + within;
    }
    return place;
  }

  /// The first entry from this one on that is not plainly outside the piece, or else `count`. Every
  /// piece goes through all entries, so this is the loop that counts.
  int64_t skip_outside(int64_t entry, int64_t count) const {
    if (cuts_.empty() || cuts_[0].period != size_) {
      return entry;
    }
    const auto skip = [&, cut = cuts_[0], size = size_, stride = stride_](const auto* places) {
      for (; entry < count; ++entry) {
        const int64_t place = places[entry * stride];
        if (static_cast<uint64_t>(place) - cut.first < static_cast<uint64_t>(cut.length) ||
            static_cast<uint64_t>(place) >= static_cast<uint64_t>(size)) {
          break;
        }
      }
      return entry;
    };
    return is_long_ ? skip(static_cast<const int64_t*>(data_))
                    : skip(static_cast<const int32_t*>(data_));
  }

 private:
  /// Of each `period` positions, the piece has `length` from `first` on.
  struct Cut {
    int64_t period;
    int64_t first;
    int64_t length;
  };

  std::vector<Cut> cuts_;
  /// Of all of the table.
  int64_t size_;
  int64_t least_ = 0;
  /// A device asserts instead, as its kernels do.
  bool may_throw_;
  Tensor index_;
  const void* data_;
  int64_t stride_;
  bool is_long_;
};

Tensor to_front(const Tensor& tensor, at::IntArrayRef dims) {
  std::vector<int64_t> front(dims.size());
  std::iota(front.begin(), front.end(), 0);
  return tensor.movedim(dims, front);
}

Tensor entries_to_front(const Tensor& tensor, const Lookup& lookup) {
  std::vector<int64_t> dims(lookup.indices[0].dim());
  std::iota(dims.begin(), dims.end(), lookup.first_entry_dim);
  return to_front(tensor, dims);
}

/// Calls `use(places, entries)` for the entries that lie in the piece, in order, and with no more
/// at once than take its bytes.
void for_entries_in(const Tensor& piece, const Lookup& lookup,
                    c10::function_ref<void(const Indices&, const Indices&)> use) {
  std::vector<Dimension> dimensions;
  int64_t rows = 1;
  for (size_t which = 0; which < lookup.dims.size(); ++which) {
    dimensions.emplace_back(piece, lookup, which);
    rows *= piece.size(lookup.dims[which]);
  }
  const at::IntArrayRef sizes = lookup.indices[0].sizes();
  const int64_t count = lookup.indices[0].numel();
  const int64_t places = std::ssize(dimensions);
  const int64_t width = places + std::ssize(sizes);
  // Sorting and copying the indices takes as much again.
  const auto affordable = static_cast<int64_t>(piece.nbytes() / (4 * width * sizeof(int64_t)));
  const int64_t most = std::max<int64_t>(1, std::min({affordable, rows, count}));

  for (int64_t entry = 0; entry < count;) {
    const Tensor found = at::empty({width, most}, at::kLong);
    auto* columns = found.mutable_data_ptr<int64_t>();
    int64_t filled = 0;
    for (; entry < count && filled < most; ++entry) {
      for (const Dimension& dimension : dimensions) {
        entry = dimension.skip_outside(entry, count);
      }
      if (entry == count) {
        break;
      }
      bool is_inside = true;
      for (int64_t which = 0; which < places; ++which) {
        is_inside &= (columns[which * most + filled] = dimensions[which].place(entry)) >= 0;
      }
      for (int64_t dim = std::ssize(sizes), left = entry; is_inside && dim-- > 0;) {
        columns[(places + dim) * most + filled] = left % sizes[dim];
        left /= sizes[dim];
      }
      filled += is_inside ? 1 : 0;
    }
    if (filled > 0) {
      const Tensor indices = found.narrow(1, 0, filled).to(piece.device());
      Indices in_piece;
      Indices in_entries;
      for (int64_t row = 0; row < width; ++row) {
        (row < places ? in_piece : in_entries).push_back(indices[row]);
      }
      use(in_piece, in_entries);
    }
  }
}

void put_at(Tensor target, const Indices& indices, const Tensor& values, bool adds) {
  if (adds && indices.size() == 1 && target.is_cpu()) {  // Faster, and adds in a fixed order.
    target.index_add_(0, indices.get(0).value(), values);
  } else {
    at::_index_put_impl_(target, indices, values, adds, /*unsafe=*/true);
  }
}

}  // namespace

std::vector<int64_t> Lookup::entry_sizes(const Tensor& table) const {
  std::vector<int64_t> sizes;
  for (int64_t dim = 0; dim < table.dim(); ++dim) {
    if (!std::ranges::binary_search(dims, dim)) {
      sizes.push_back(table.size(dim));
    }
  }
  const at::IntArrayRef entries = indices[0].sizes();
  sizes.insert(sizes.begin() + first_entry_dim, entries.begin(), entries.end());
  return sizes;
}

void add_taken(const Tensor& total, const Tensor& piece, const Lookup& lookup) {
  const Tensor from = to_front(piece, lookup.dims);
  const Tensor to = entries_to_front(total, lookup);
  for_entries_in(piece, lookup, [&](const Indices& places, const Indices& entries) {
    put_at(to, entries, at::index(from, places), /*adds=*/true);
  });
}

void put(const Tensor& piece, const Tensor& values, const Lookup& lookup, bool adds) {
  const std::vector<int64_t> sizes = lookup.entry_sizes(piece);
  Tensor all = values.to(piece.device());
  while (all.dim() > std::ssize(sizes)) {
    all = all.select(0, 0);
  }
  const Tensor from = entries_to_front(all.expand(sizes), lookup);
  const Tensor to = to_front(piece, lookup.dims);
  for_entries_in(piece, lookup, [&](const Indices& places, const Indices& entries) {
    put_at(to, places, at::index(from, entries), adds);
  });
}

}  // namespace wholebatch::ops
