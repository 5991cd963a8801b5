#include "run/invoke.h"

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/record_function.h>
#include <c10/core/DefaultDtype.h>

#include <set>

#include "rules/tally.h"
#include "run/memory.h"

namespace wholebatch::run {
namespace {

using Method = Implementation::Method;

bool is_micro_batch(const Invocation& invocation) {
  return std::ranges::any_of(
      invocation.slices, [](const ir::Slice& slice) { return slice.rows.count < slice.cut.rows; });
}

// See Note [Wide partials].
bool widens(const Invocation& invocation) {
  return invocation.is_partial && invocation.kernel.slicing.can_widen && is_micro_batch(invocation);
}

/// Runs one invocation, and uses up its operands.
class Invoker {
 public:
  explicit Invoker(Invocation& invocation)
      : invocation_(invocation),
        kernel_(invocation.kernel),
        call_(kernel_.call),
        slicing_(kernel_.slicing),
        implementation_(kernel_.implementation),
        operands_(invocation.operands) {
    TORCH_CHECK(!call_.definition || !call_.definition->expired(), "wholebatch: ", kernel_.name,
                " was unregistered or defined again before its recorded calls had run. Define it "
                "before the block.");
    if (call_.op && is_micro_batch(invocation)) {
      rules::note_use(*call_.op, rules::Use::Cut);
      if (std::ranges::any_of(invocation.slices, [](const ir::Slice& slice) {
            return slice.rule->slides(slice.cut);
          })) {
        rules::note_use(*call_.op, rules::Use::Slid);
      }
    }
    if (call_.part_of && is_micro_batch(invocation)) {
      rules::note_use(*call_.part_of, rules::Use::Expanded);
    }
  }

  Tensors run() && {
    switch (implementation_.method) {
      case Method::Fill:
        return {fill()};
      case Method::Copy:
        return {own(std::move(operands_.back()), 0)};
      case Method::Scatter:
        return {scatter()};
      case Method::Call:
        break;
    }
    return implementation_.direct != nullptr ? call_direct() : call_operator();
  }

  void accumulate(const at::Tensor& total) && {
    RECORD_FUNCTION(kernel_.name, std::vector<c10::IValue>(operands_.begin(), operands_.end()));
    if (slicing_.addend >= 0) {
      const at::Tensor addend = std::exchange(operands_[slicing_.addend], total);
      if (addend.defined() && !is_later_term()) {
        total.add_(addend);
      }
    }
    make_dense();
    restart_counters();
    complete_operands();
    implementation_.accumulate(total, make_stack());
  }

 private:
  bool is_sliced(size_t operand) const {
    return std::ranges::any_of(invocation_.slices, [&](const ir::Slice& slice) {
      return static_cast<bool>(slice.operand_layout(operand));
    });
  }

  bool is_partial(size_t result) const {
    return std::ranges::any_of(
        invocation_.slices, [&](const ir::Slice& slice) { return !slice.result_layout(result); });
  }

  /// Whether the first result is a partial one, and not the first of them.
  bool is_later_term() const {
    return std::ranges::any_of(invocation_.slices, [](const ir::Slice& slice) {
      return !slice.result_layout(0) && slice.rows.begin > 0;
    });
  }

  ir::Geometry sized(size_t operand, ir::Geometry geometry) const {
    for (const ir::Slice& slice : invocation_.slices) {
      if (const ir::Layout layout = slice.operand_layout(operand)) {
        geometry = geometry.piece(layout, slice.operand_rows(operand).count);
      }
    }
    return geometry;
  }

  at::Tensor fresh_result(size_t result) const {
    return allocate(*invocation_.geometries[result], kernel_.elements[result]);
  }

  bool is_like_result(const at::Tensor& tensor, size_t result) const {
    return conforms(tensor, *invocation_.geometries[result], kernel_.elements[result]);
  }

  bool can_become(const at::Tensor& tensor, size_t result) const {
    return is_sole_owner(tensor) && is_like_result(tensor, result);
  }

  /// The tensor itself if it can serve as the result, and otherwise a copy that can.
  at::Tensor own(at::Tensor tensor, size_t result) const {
    return can_become(tensor, result) ? std::move(tensor) : fresh_result(result).copy_(tensor);
  }

  /// Zeros of an operand's shape that take no memory, unless the kernel must see its strides.
  at::Tensor stand_in(size_t operand) const {
    const TensorType type = call_.operand_types[operand].densified();
    const ir::Geometry geometry = sized(operand, type.geometry);
    if (kernel_.operands[operand].shape_only && !geometry.is_contiguous()) {
      return allocate(geometry, type.element);
    }
    return allocate(ir::contiguous({}, geometry.itemsize), type.element)
        .zero_()
        .expand(geometry.sizes);
  }

  /// Some kernels take it for granted that what their forward returned is still contiguous, and
  /// read it by pointer. The rows of a whole value need not be.
  void make_dense(size_t operand) {
    const TensorType& type = call_.operand_types[operand];
    at::Tensor& tensor = operands_[operand];
    if (!tensor.defined() || !is_sliced(operand)) {
      return;
    }
    if (!tensor.is_non_overlapping_and_dense() && type.geometry.is_dense()) {
      tensor = allocate(sized(operand, type.geometry), type.element).copy_(tensor);
    }
    // One row of a permuted tensor can count as contiguous with any stride in that dimension.
    // `linalg_lu_solve` steps by that stride all the same.
    if (tensor.is_contiguous() && !type.geometry.is_contiguous()) {
      tensor = alias(tensor, ir::contiguous(tensor.sizes().vec(), type.geometry.itemsize),
                     element_of(tensor));
    }
  }

  void make_dense() {
    for (size_t i = 0; i < operands_.size() && !implementation_.takes_any_strides; ++i) {
      make_dense(i);
    }
  }

  void restart_counters() {
    for (const int32_t counter : slicing_.counters) {
      if (at::Tensor& index = operands_[counter]; is_sliced(counter)) {
        index = at::arange(index.numel(), index.options()).view(index.sizes());
      }
    }
  }

  void convert_operands() {
    if (call_.promotes_to && *call_.promotes_to != c10::get_default_dtype_as_scalartype()) {
      for (at::Tensor& operand : operands_) {
        operand = operand.to(*call_.promotes_to);
      }
    }
    if (widens(invocation_) && implementation_.call_wide == nullptr) {
      for (at::Tensor& operand : operands_) {
        operand = operand.to(partial_dtype(operand.scalar_type()));
      }
    }
  }

  void prepare_operands() {
    make_dense();
    if (slicing_.addend >= 0 && (is_later_term() || !operands_[slicing_.addend].defined())) {
      operands_[slicing_.addend] = stand_in(slicing_.addend);
    }
    restart_counters();
    if (const int32_t spoiled = implementation_.spoiled_operand;
        spoiled >= 0 && !is_sole_owner(operands_[spoiled])) {
      operands_[spoiled] = operands_[spoiled].clone();
    }
    for (size_t result = 0; result < call_.written.size(); ++result) {
      at::Tensor& target = operands_[call_.written[result]];
      target = target.defined() ? own(std::move(target), result) : fresh_result(result);
    }
    complete_operands();
  }

  /// An operator needs a tensor for each operand, and the dtypes in which it is to work.
  void complete_operands() {
    if (implementation_.direct != nullptr) {
      return;
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (!operands_[i].defined()) {
        operands_[i] = stand_in(i);
      }
    }
    convert_operands();
  }

  /// {first, length, stride} for each slice: the runs of the result's memory that it holds, of what
  /// the slice before it holds.
  std::vector<int64_t> window() const {
    std::vector<int64_t> window;
    const int32_t operand = slicing_.window_operand;
    ir::Geometry geometry = operand < 0
                                ? kernel_.results[0].geometry
                                : ir::contiguous(call_.operand_types[operand].geometry.sizes, 1);
    for (const ir::Slice& slice : invocation_.slices) {
      const ir::Layout layout =
          operand < 0 ? slice.result_layout(0) : slice.operand_layout(operand);
      const int64_t row = geometry.strides[layout.dim] * layout.inner;
      window.insert(window.end(),
                    {slice.rows.begin * row, slice.rows.count * row, layout.rows * row});
      geometry = geometry.piece(layout, slice.rows.count);
    }
    return window;
  }

  /// See Slicing::table_argument.
  std::vector<int64_t> table_rows() const {
    std::vector<int64_t> rows;
    for (const ir::Slice& slice : invocation_.slices) {
      if (slice.factor().side == ir::Factor::Side::Table && slice.rows.count < slice.cut.rows) {
        const ir::Layout layout = slice.operand_layout(0);
        rows.insert(rows.end(),
                    {layout.dim, layout.rows, layout.inner, slice.rows.begin, slice.rows.count});
      }
    }
    return rows;
  }

  int64_t start_of(Slicing::StartArgument argument) const {
    int64_t start = 0;
    for (const ir::Slice& slice : invocation_.slices) {
      const ir::Factor& factor = slice.factor();
      const ir::Place place =
          argument.operand < 0 ? factor.results[0] : factor.operands[argument.operand];
      if (place.dim == argument.dim) {
        start += factor.rows_at(place, slice.rows).begin * slice.cut.inner * place.inner;
      }
    }
    return start;
  }

  /// The arguments of the call, once they have passed its check.
  Stack make_stack() const {
    Stack stack;
    stack.reserve(call_.arguments.size() + 1);
    stack.assign(call_.arguments.begin(), call_.arguments.end());
    unshare_lists(stack);
    for (size_t i = 0; i < operands_.size(); ++i) {
      set_tensor_at(stack, call_.operand_positions[i], operands_[i]);
    }
    for (size_t i = 0; i < invocation_.scalars.size(); ++i) {
      stack[call_.scalar_arguments[i]] = invocation_.scalars[i];
    }
    if (!invocation_.slices.empty()) {
      for (const Slicing::SizeArgument size : slicing_.size_arguments) {
        const at::IntArrayRef sizes = size.operand < 0
                                          ? at::IntArrayRef(invocation_.geometries[0]->sizes)
                                          : operands_[size.operand].sizes();
        // A list can be shorter than the shape, as an "output_size" is. It then has the last sizes.
        c10::IValue& argument = stack[size.index];
        argument = argument.isList()
                       ? c10::IValue(sizes.slice(sizes.size() - argument.toListRef().size()))
                       : c10::IValue(sizes[size.dim]);
      }
      for (const Slicing::StartArgument start : slicing_.start_arguments) {
        stack[start.index] = stack[start.index].toInt() + start.sign * start_of(start);
      }
      if (slicing_.window_argument >= 0) {
        stack[slicing_.window_argument] = window();
      }
      if (slicing_.table_argument >= 0) {
        stack[slicing_.table_argument] = table_rows();
      }
    }
    if (implementation_.check != nullptr) {
      implementation_.check(call_.op.value(), stack);
    }
    return stack;
  }

  at::Tensor conform(at::Tensor tensor, size_t result) const {
    if (kernel_.results[result].opaque || is_like_result(tensor, result)) {
      return tensor;
    }
    const at::IntArrayRef sizes = invocation_.geometries[result]->sizes;
    TORCH_CHECK(tensor.sizes() == sizes, "wholebatch: ", kernel_.name, " returned the shape ",
                tensor.sizes(), " where its meta kernel promised ", sizes);
    const bool stays_wide = widens(invocation_) && is_partial(result);
    return stays_wide ? std::move(tensor) : fresh_result(result).copy_(tensor);
  }

  /// The operand that the result can be written over, if the kernel has a form that does so.
  const at::Tensor* reusable_operand() const {
    const bool can_reuse =
        implementation_.direct != nullptr || implementation_.op_into || implementation_.op_in_place;
    for (size_t i = 0; i < operands_.size() && can_reuse; ++i) {
      if (kernel_.operands[i].reusable && can_become(operands_[i], 0)) {
        return &operands_[i];
      }
    }
    return nullptr;
  }

  Stack call_aten() const {
    const at::Tensor* reused = reusable_operand();
    Stack stack = make_stack();
    const at::AutoGradMode grad_mode(call_.grad_mode);
    const HeapCharge charge(operands_.empty() ? 0
                                              : implementation_.heap.bytes(operands_[0].numel()));
    if (reused != nullptr && implementation_.op_into) {
      stack.emplace_back(*reused);
      implementation_.op_into->callBoxed(stack);
    } else if (reused != nullptr) {
      implementation_.op_in_place.value().callBoxed(stack);
    } else if (widens(invocation_) && implementation_.call_wide != nullptr) {
      implementation_.call_wide(call_.op.value(), stack, partial_dtype(kernel_.elements[0].dtype));
    } else if (implementation_.substitute != nullptr) {
      implementation_.substitute(call_.op.value(), stack);
    } else {
      call_.op.value().callBoxed(stack);
    }
    return stack;
  }

  Tensors call_operator() {
    prepare_operands();
    const Stack returns = call_aten();
    Tensors results;
    for (const int32_t operand : call_.written) {
      results.push_back(conform(operands_[operand], results.size()));
    }
    for (const Position position : call_.return_positions) {
      at::Tensor tensor = tensor_at(returns, position);
      results.push_back(tensor.defined() ? conform(std::move(tensor), results.size()) : tensor);
    }
    return results;
  }

  Tensors call_direct() {
    RECORD_FUNCTION(kernel_.name, std::vector<c10::IValue>(operands_.begin(), operands_.end()));
    prepare_operands();
    const at::Tensor* reused = reusable_operand();
    Tensors results{reused != nullptr ? *reused : fresh_result(0)};
    while (results.size() < invocation_.geometries.size()) {
      results.push_back(fresh_result(results.size()));
    }
    implementation_.direct(make_stack(), results);
    return results;
  }

  at::Tensor fill() const {
    at::Tensor result = fresh_result(0);
    if (implementation_.fill) {
      result.fill_(*implementation_.fill);
    } else if (!invocation_.scalars.empty()) {
      result.fill_(invocation_.scalars[0].toScalar());
    }
    return result;
  }

  at::Tensor scatter() {
    at::Tensor base = own(std::move(operands_[0]), 0);
    const TensorType& window = implementation_.window;
    alias(base, sized(1, window.geometry), window.element).copy_(operands_[1]);
    return base;
  }

  const Invocation& invocation_;
  const Kernel& kernel_;
  const RecordedCall& call_;
  const Slicing& slicing_;
  const Implementation& implementation_;
  Tensors& operands_;
};

}  // namespace

bool tries_algorithms(const Invocation& call) {
  if (!call.kernel.implementation.is_tuned || !at::globalContext().benchmarkCuDNN()) {
    return false;
  }
  constexpr size_t kMostShapes = 1 << 16;
  // cuDNN's choices are cached for each thread.
  thread_local std::set<std::vector<int64_t>> seen;
  std::vector<int64_t> shape{static_cast<int64_t>(call.kernel.id)};
  for (const ir::Slice& slice : call.slices) {
    shape.insert(shape.end(), {slice.cut.dim, slice.rows.count});
  }
  if (seen.size() >= kMostShapes) {
    seen.clear();
  }
  return seen.insert(std::move(shape)).second;
}

Tensors invoke(Invocation call) { return Invoker(call).run(); }

bool can_accumulate(const Invocation& call, const at::Tensor& total) {
  const Kernel& kernel = call.kernel;
  const bool converts = widens(call) && kernel.implementation.call_wide == nullptr;
  return kernel.implementation.accumulate != nullptr && total.defined() &&
         (converts || element_of(total) == kernel.elements[0]);
}

void invoke_accumulating(Invocation call, const at::Tensor& total) {
  Invoker(call).accumulate(total);
}

}  // namespace wholebatch::run
