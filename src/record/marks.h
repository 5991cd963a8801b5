#pragma once

#include <optional>
#include <vector>

#include "ir/geometry.h"

namespace wholebatch::record {

/// The parts of one real storage that were split. Every view inside such a part is recorded, and
/// finds the batch by its strides. Slicing real data is exact in any layout, so a view for which
/// that is ambiguous is at no risk.
class Marks {
 public:
  /// An empty layout marks a batch too short to split.
  void add(const ir::Geometry& geometry, ir::Layout batch);

  /// Nothing if the view lies in no marked part, and an empty layout if it has no batch.
  std::optional<ir::Layout> find(const ir::Geometry& view) const;
  bool empty() const { return marks_.empty(); }

 private:
  struct Mark {
    ir::Span span;
    int32_t dim = -1;
    int32_t rows = 0;
    /// Bytes from one row to the next.
    int64_t row = 0;

    bool operator==(const Mark&) const = default;
  };

  static ir::Layout layout_in(const ir::Geometry& view, const Mark& mark);

  std::vector<Mark> marks_;
};

}  // namespace wholebatch::record
