#pragma once

#include <cstdint>
#include <vector>

namespace wholebatch::ir {

using Shape = std::vector<int64_t>;

/// Where an axis lies in a tensor. Dimension `dim` has the size `outer * rows * inner`. So for the
/// axis B, [B*T,C] is {0, B, T}, and both [T*B,C] and a concatenation along B are {0, B, 1}.
/// A default layout means "whole".
struct Layout {
  int32_t dim = -1;
  int32_t rows = 0;
  int64_t inner = 1;

  explicit operator bool() const { return dim >= 0; }
  bool operator==(const Layout&) const = default;
  int64_t outer(const Shape& sizes) const { return sizes[dim] / (rows * inner); }
};

/// Consecutive rows of an axis.
struct Rows {
  int64_t begin = 0;
  int64_t count = 0;

  int64_t end() const { return begin + count; }
  bool operator==(const Rows&) const = default;
};

/// A half-open range of bytes in a storage.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool overlaps(Span other) const { return begin < other.end && other.begin < end; }
  bool contains(Span other) const { return begin <= other.begin && other.end <= end; }
  bool operator==(const Span&) const = default;
};

/// The smallest span that contains both.
Span hull(Span a, Span b);

/// How a tensor's elements lie in memory. Strides and offset count elements.
struct Geometry {
  Shape sizes;
  Shape strides;
  int64_t offset = 0;
  int64_t itemsize = 1;

  bool operator==(const Geometry&) const = default;
  int rank() const { return static_cast<int>(sizes.size()); }
  int64_t numel() const;
  int64_t bytes() const { return numel() * itemsize; }
  Span span() const;

  /// Whether the elements fill their span, each once, in some order of the dimensions.
  bool is_dense() const;
  /// Whether it is dense with the last dimension innermost.
  bool is_contiguous() const;
  /// Whether both put every element at the same distance from their first.
  bool same_arrangement(const Geometry& other) const;
  /// Whether a run of rows is one stretch of memory.
  bool rows_are_outermost(Layout layout) const;

  /// The dense geometry with this one's sizes and order of dimensions, at offset zero.
  Geometry densified() const;
  /// The geometry of a micro-batch of `rows` rows, in a buffer that holds only those rows.
  Geometry piece(Layout layout, int64_t rows) const;
};

Geometry contiguous(Shape sizes, int64_t itemsize);

}  // namespace wholebatch::ir
