#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <optional>
#include <vector>

#include "aten/tensor_type.h"
#include "ir/signature.h"

namespace wholebatch {

using Stack = torch::jit::Stack;

/// Where a tensor sits in a stack: at `index`, and at `item` if that is a list.
struct Position {
  int32_t index = -1;
  int32_t item = -1;
};

at::Tensor tensor_at(const Stack& stack, Position position);
/// Lists are shared between copies of a stack, so call `unshare_lists` first.
void set_tensor_at(Stack& stack, Position position, at::Tensor tensor);
void unshare_lists(Stack& stack);
/// The defined tensors of a stack, other than Python numbers that were wrapped as tensors.
std::vector<Position> tensor_positions(const Stack& stack);

/// A signature with what it takes to run it through ATen.
///
/// Its operands are the call's tensors, in order. Its results are first the new contents of the
/// operands that the call writes, then the tensors that it returns besides those.
struct Kernel : ir::Signature {
  enum class Method : uint8_t {
    Call,     ///< Calls `op`.
    Fill,     ///< Allocates the result and fills it with `fill`, or else with the node's scalar.
    Copy,     ///< Copies the last operand into the result.
    Scatter,  ///< Writes operand 1 into operand 0 through `window`.
  };

  /// An argument that holds one size of an operand, or with no operand the first result's shape.
  struct SizeArgument {
    int32_t index = 0;
    int32_t operand = -1;
    int32_t dim = 0;
  };

  /// Adds the result of a call with these arguments to `total`.
  using Accumulate = void (*)(const at::Tensor& total, const Stack& arguments);

  // Note [Direct kernels]
  // Where the engine has loops of its own for a call, they run in place of `op`. They get the
  // results allocated, the first of them over a reusable operand if one is free.
  using Direct = void (*)(const Stack& arguments, at::TensorList results);

  Method method = Method::Call;
  Direct direct = nullptr;
  std::optional<c10::OperatorHandle> op;
  /// The overload of `op` that takes its result as a last argument.
  std::optional<c10::OperatorHandle> op_into;
  /// Or the one that writes its result over its first argument.
  std::optional<c10::OperatorHandle> op_in_place;
  Accumulate accumulate = nullptr;
  bool grad_mode = false;
  /// It reads operands through their strides. Others get each dense operand as a dense micro-batch.
  bool takes_any_strides = false;
  /// For a user's operator. Once this has expired, `op` dangles.
  std::optional<std::weak_ptr<const void>> definition;

  /// The call's arguments and returns, less their tensors.
  Stack arguments;
  Stack returns;
  std::vector<Position> operand_positions;
  std::vector<TensorType> operand_types;
  std::vector<int32_t> written;
  /// For each result after the written operands.
  std::vector<Position> return_positions;
  std::vector<Element> elements;  ///< For each result.

  /// Arguments whose values belong to the node, so that a new learning rate is no new kernel.
  std::vector<int32_t> scalar_arguments;
  std::vector<SizeArgument> size_arguments;
  /// An argument that is told which elements of the full result a micro-batch holds.
  int32_t window_argument = -1;
  /// An operand that is added to the result, and so must enter only one partial sum.
  int32_t addend = -1;
  /// Index operands that count 0, 1, 2, ...: each micro-batch counts from zero again.
  std::vector<int32_t> counters;
  std::optional<at::Scalar> fill;
  TensorType window;

  TensorType result_type(size_t result) const {
    return {results[result].geometry, elements[result]};
  }
  void add_result(TensorType type);
};

inline const Kernel& as_kernel(const ir::Signature& signature) {
  return static_cast<const Kernel&>(
      signature);  // NOLINT(*-static-cast-downcast): no other kind is recorded
}

}  // namespace wholebatch
