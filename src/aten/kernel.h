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

/// What was called: an operator with its arguments and returns, less their tensors.
///
/// Its operands are the call's tensors, in order. Its results are first the new contents of the
/// operands that the call writes, then the tensors that it returns besides those.
struct RecordedCall {
  /// Empty for inputs, views, copies and fused kernels.
  std::optional<c10::OperatorHandle> op;
  /// For a user's operator. Once this has expired, `op` dangles.
  std::optional<std::weak_ptr<const void>> definition;
  /// In an expansion: the operator that it is a part of.
  std::optional<c10::OperatorHandle> part_of;
  /// Its rule may add some after those of the schema, for `direct` or `substitute` to read.
  Stack arguments;
  Stack returns;

  std::vector<Position> operand_positions;
  std::vector<TensorType> operand_types;
  std::vector<int32_t> written;
  /// For each result after the written operands.
  std::vector<Position> return_positions;
  /// Arguments whose values belong to the node, so that a new learning rate is no new kernel.
  std::vector<int32_t> scalar_arguments;

  bool grad_mode = false;
  /// The default dtype at the time, if the call converts its integer operands to that.
  std::optional<at::ScalarType> promotes_to;
};

// Note [Wide partials]
// A partial result can overflow half precision, or lose more to rounding than the whole result is
// worth. So a call in half precision makes its partial results in float32, and only their total is
// rounded. A total is held in `total_dtype`, which for some combiners is wider still.

/// The dtype in which partial results are made: float32 for the narrower floating-point types.
at::ScalarType partial_dtype(at::ScalarType dtype);
/// The dtype in which they are combined.
at::ScalarType total_dtype(at::ScalarType dtype, ir::Combiner combiner);

/// How the call on a micro-batch differs from the recorded one, besides having smaller operands.
struct Slicing {
  /// An argument that holds one size of an operand, or with no operand the first result's shape.
  struct SizeArgument {
    int32_t index = 0;
    int32_t operand = -1;
    int32_t dim = 0;
  };

  /// An integer argument that moves by `sign` times the index at which a piece starts, in a
  /// dimension of an operand, or with no operand of the first result.
  struct StartArgument {
    int32_t index = 0;
    int32_t operand = -1;
    int32_t dim = 0;
    int32_t sign = 1;
  };

  std::vector<SizeArgument> size_arguments;
  std::vector<StartArgument> start_arguments;
  /// An argument that is told which elements of the full result a micro-batch holds.
  int32_t window_argument = -1;
  /// If set, the window counts in a contiguous tensor of this operand's shape instead.
  int32_t window_operand = -1;
  /// An argument that is told which rows of a lookup's table a micro-batch holds: the dimension,
  /// rows and inner size of each cut, and the first row and the count.
  int32_t table_argument = -1;
  /// An operand that is added to the result, and so must enter only one partial sum.
  int32_t addend = -1;
  /// Index operands that count 0, 1, 2, ...: each micro-batch counts from zero again.
  std::vector<int32_t> counters;
  /// Whether the call may run in a wider dtype. See Note [Wide partials].
  bool can_widen = true;
};

/// What a CPU kernel takes from malloc, where PyTorch's allocator does not see it. Each thread
/// works on one lane at a time: a run of the first operand's elements, such as a row to be sorted.
struct HeapUse {
  int64_t shared_bytes = 0;
  int64_t lane_bytes = 0;
  int64_t lane_size = 1;

  /// For a first operand of `numel` elements.
  int64_t bytes(int64_t numel) const;
};

/// The code that runs a call.
struct Implementation {
  enum class Method : uint8_t {
    Call,     ///< Calls `direct`, or else the operator.
    Fill,     ///< Allocates the result and fills it with `fill`, or else with the node's scalar.
    Copy,     ///< Copies the last operand into the result.
    Scatter,  ///< Writes operand 1 into operand 0 through `window`.
  };

  // Note [Direct kernels]
  // Where the engine has loops of its own for a call, they run in place of the operator. They get
  // the results allocated, the first of them over a reusable operand if one is free.
  using Direct = void (*)(const Stack& arguments, at::TensorList results);
  /// Runs in place of the operator, and leaves returns like the operator's on the stack.
  using Substitute = void (*)(const c10::OperatorHandle& op, Stack& stack);
  /// Adds the result of a call with these arguments to `total`, less any addend.
  using Accumulate = void (*)(const at::Tensor& total, const Stack& arguments);
  /// Calls a form of `op` that returns `dtype` from narrower operands.
  using CallWide = void (*)(const c10::OperatorHandle& op, Stack& stack, at::ScalarType dtype);
  /// Throws if the operands' values are invalid. See Note [Checks of data].
  using Check = void (*)(const c10::OperatorHandle& op, const Stack& arguments);

  Method method = Method::Call;
  Direct direct = nullptr;
  Substitute substitute = nullptr;
  Accumulate accumulate = nullptr;
  /// Without it, wide partial results come from converted operands.
  CallWide call_wide = nullptr;
  Check check = nullptr;
  /// The overload of the operator that takes its result as a last argument.
  std::optional<c10::OperatorHandle> op_into;
  /// Or the one that writes its result over its first argument.
  std::optional<c10::OperatorHandle> op_in_place;
  std::optional<at::Scalar> fill;
  TensorType window;

  /// It reads operands through their strides. Others get each dense operand as a dense micro-batch.
  bool takes_any_strides = false;
  /// Under `cudnn.benchmark`, its first call at each shape tries algorithms, whatever they take.
  bool is_tuned = false;
  /// An operand that the kernel overwrites without saying so. It gets a copy if that is shared.
  int32_t spoiled_operand = -1;
  HeapUse heap;
};

/// A signature with what it takes to run it through ATen.
struct Kernel : ir::Signature {
  RecordedCall call;
  Slicing slicing;
  Implementation implementation;
  std::vector<Element> elements;  ///< For each result.

  TensorType result_type(size_t result) const {
    return {results[result].geometry, elements[result]};
  }
  void add_result(TensorType type);
  void set_combiner(size_t result, ir::Combiner combiner);
};

inline const Kernel& as_kernel(const ir::Signature& signature) {
  return static_cast<const Kernel&>(
      signature);  // NOLINT(*-static-cast-downcast): no other kind is recorded
}

}  // namespace wholebatch
