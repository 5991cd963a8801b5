#include "record/marks.h"

namespace wholebatch::record {

void Marks::add(const ir::Geometry& geometry, ir::Layout batch) {
  const int64_t row = batch ? geometry.strides[batch.dim] * batch.inner * geometry.itemsize : 0;
  const Mark mark{geometry.span(), batch.dim, batch.rows, row};
  std::erase(marks_, mark);
  marks_.push_back(mark);
}

std::optional<ir::Layout> Marks::find(const ir::Geometry& view) const {
  const ir::Span span = view.span();
  std::optional<ir::Layout> found;
  for (auto mark = marks_.rbegin(); mark != marks_.rend() && !(found && *found); ++mark) {
    if (mark->span.contains(span)) {
      found = layout_in(view, *mark);
    }
  }
  return found;
}

ir::Layout Marks::layout_in(const ir::Geometry& view, const Mark& mark) {
  const auto step = [&](int dim) { return view.strides[dim] * view.itemsize; };
  if (mark.dim < 0) {
    return {};
  }
  if (mark.dim < view.rank() && view.sizes[mark.dim] == mark.rows && step(mark.dim) == mark.row) {
    return {mark.dim, mark.rows, 1};
  }
  ir::Layout fewer;
  for (int32_t dim = 0; dim < view.rank() && mark.row > 0; ++dim) {
    const int64_t extent = step(dim) * view.sizes[dim];
    if (view.sizes[dim] < 2 || step(dim) == 0 || extent % mark.row != 0) {
      continue;
    }
    const bool holds_rows = mark.row % step(dim) == 0;
    if (holds_rows && extent % (mark.row * mark.rows) == 0) {
      return {dim, mark.rows, mark.row / step(dim)};
    }
    // Some of the rows, as in x[:10] or x[::2], are a batch of their own.
    const int64_t rows = holds_rows ? extent / mark.row : view.sizes[dim];
    if (!fewer && rows > 1 && rows < mark.rows && step(dim) < mark.row * mark.rows) {
      fewer = {dim, static_cast<int32_t>(rows), view.sizes[dim] / rows};
    }
  }
  return fewer;
}

}  // namespace wholebatch::record
