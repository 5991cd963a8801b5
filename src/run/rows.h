#pragma once

// Moving micro-batches into and out of whole tensors.

#include "aten/tensor_type.h"
#include "run/spill.h"

namespace wholebatch::run {

using ir::Rows;

/// A view of the rows where one is possible, and otherwise a dense copy.
at::Tensor take_rows(const at::Tensor& whole, ir::Layout layout, Rows rows);
/// The rows as a dense tensor, which is a view only if they are one stretch of memory.
at::Tensor take_dense_rows(const at::Tensor& whole, ir::Layout layout, Rows rows);
void put_rows(const at::Tensor& whole, ir::Layout layout, Rows rows, const at::Tensor& piece);

/// In a blob each row is one stretch, so that sweeps with other micro-batch sizes can read it.
void write_rows(Blob& blob, ir::Layout layout, Rows rows, const at::Tensor& piece);
void read_rows(Blob& blob, ir::Layout layout, Rows rows, const at::Tensor& piece);

}  // namespace wholebatch::run
