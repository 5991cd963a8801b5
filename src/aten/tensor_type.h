#pragma once

// Between ATen's tensors and the planner's geometries. Nothing here goes through the dispatcher,
// so none of it is seen by autograd or by the recorder.

#include <ATen/core/Tensor.h>

#include "ir/geometry.h"

namespace wholebatch {

/// What a tensor's elements are, and where.
struct Element {
  at::ScalarType dtype = at::kByte;
  at::Device device = at::kCPU;
  bool conj = false;
  bool neg = false;

  bool operator==(const Element&) const = default;
  /// The same without the lazy conjugation and negation.
  Element resolved() const { return {dtype, device}; }
};

struct TensorType {
  ir::Geometry geometry;
  Element element;

  bool operator==(const TensorType&) const = default;
  /// The type of a fresh copy.
  TensorType densified() const { return {geometry.densified(), element.resolved()}; }
};

Element element_of(const at::Tensor& tensor);
ir::Geometry geometry_of(const at::Tensor& tensor);
TensorType type_of(const at::Tensor& tensor);
/// The type that covers a span of a storage, byte by byte.
TensorType bytes_type(ir::Span span, at::Device device);

/// The number by which the planner knows a device.
int device_code(at::Device device);

/// Whether the tensor is an array in one storage, unlike a sparse, nested or quantized one.
bool is_strided(const at::Tensor& tensor);

/// Whether the tensor has this type, wherever in its storage it starts.
bool conforms(const at::Tensor& tensor, const ir::Geometry& geometry, const Element& element);

/// Whether nothing else can see the tensor's memory, and the tensor is all of that memory.
bool is_sole_owner(const at::Tensor& tensor);

at::Tensor tensor_over(c10::Storage storage, const ir::Geometry& geometry, const Element& element);

/// A view of `base`'s memory. The geometry's offset counts from `base`'s first element.
at::Tensor alias(const at::Tensor& base, const ir::Geometry& geometry, const Element& element);

/// An uninitialised tensor.
at::Tensor allocate(const ir::Geometry& geometry, const Element& element);

}  // namespace wholebatch
