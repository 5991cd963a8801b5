#include "run/rows.h"

#include <ATen/ops/empty.h>

namespace wholebatch::run {
namespace {

/// The batch dimension as [outer, rows, inner], narrowed to `rows` of the `all` that it holds.
at::Tensor unfold(const at::Tensor& tensor, ir::Layout layout, int64_t all, Rows rows) {
  ir::Geometry view = geometry_of(tensor);
  const int64_t row = view.strides[layout.dim] * layout.inner;
  const int64_t outer = view.sizes[layout.dim] / (all * layout.inner);
  view.sizes[layout.dim] = layout.inner;
  view.sizes.insert(view.sizes.begin() + layout.dim, {outer, rows.count});
  view.strides.insert(view.strides.begin() + layout.dim, {row * all, row});
  view.offset = rows.begin * row;
  return alias(tensor, view, element_of(tensor));
}

at::Tensor unfold_piece(const at::Tensor& piece, ir::Layout layout, Rows rows) {
  return unfold(piece, layout, rows.count, {0, rows.count});
}

at::Tensor copy_rows(const at::Tensor& whole, ir::Layout layout, Rows rows) {
  const TensorType type = type_of(whole).densified();
  at::Tensor piece = allocate(type.geometry.piece(layout, rows.count), type.element);
  unfold_piece(piece, layout, rows).copy_(unfold(whole, layout, layout.rows, rows));
  return piece;
}

/// A dense piece as [rows, what lies outside them in memory, what lies inside].
at::Tensor by_row(const at::Tensor& piece, ir::Layout layout, Rows rows) {
  const int64_t inside = rows.count > 1 || piece.size(layout.dim) > 1
                             ? piece.stride(layout.dim) * layout.inner
                             : piece.numel();
  const int64_t outside = piece.numel() / (rows.count * inside);
  return piece.as_strided({rows.count, outside, inside}, {inside, rows.count * inside, 1});
}

int64_t row_bytes(const at::Tensor& piece, Rows rows) {
  return static_cast<int64_t>(piece.nbytes()) / rows.count;
}

}  // namespace

at::Tensor take_rows(const at::Tensor& whole, ir::Layout layout, Rows rows) {
  if (whole.size(layout.dim) != layout.rows * layout.inner) {
    return copy_rows(whole, layout, rows);
  }
  ir::Geometry view = geometry_of(whole);
  view.sizes[layout.dim] = rows.count * layout.inner;
  view.offset = rows.begin * layout.inner * view.strides[layout.dim];
  return alias(whole, view, element_of(whole));
}

at::Tensor take_dense_rows(const at::Tensor& whole, ir::Layout layout, Rows rows) {
  return geometry_of(whole).rows_are_outermost(layout) ? take_rows(whole, layout, rows)
                                                       : copy_rows(whole, layout, rows);
}

void put_rows(const at::Tensor& whole, ir::Layout layout, Rows rows, const at::Tensor& piece) {
  unfold(whole, layout, layout.rows, rows).copy_(unfold_piece(piece, layout, rows));
}

void write_rows(Blob& blob, ir::Layout layout, Rows rows, const at::Tensor& piece) {
  if (piece.numel() > 0) {
    blob.write(rows.begin * row_bytes(piece, rows), by_row(piece, layout, rows).contiguous());
  }
}

void read_rows(Blob& blob, ir::Layout layout, Rows rows, const at::Tensor& piece) {
  if (piece.numel() == 0) {
    return;
  }
  const at::Tensor target = by_row(piece, layout, rows);
  const at::Tensor buffer =
      target.is_contiguous() ? target : at::empty(target.sizes(), target.options());
  const int64_t end = rows.begin + rows.count;
  blob.read(rows.begin * row_bytes(piece, rows), buffer);
  target.copy_(buffer);
  if (end < layout.rows) {
    blob.read_ahead(end * row_bytes(piece, rows),
                    std::min(rows.count, layout.rows - end) * row_bytes(piece, rows));
  }
}

}  // namespace wholebatch::run
