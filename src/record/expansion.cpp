#include "record/expansion.h"

#include <c10/util/ScopeExit.h>

#include "aten/internals.h"
#include "aten/storage.h"
#include "ir/graph.h"
#include "record/infer.h"
#include "record/kernels.h"

namespace wholebatch::record {
namespace {

using ir::ValueId;
using Role = OperatorInfo::Role;

bool is_alike(const TensorType& a, const TensorType& b) {
  return a.element == b.element && a.geometry.offset == b.geometry.offset &&
         a.geometry.same_arrangement(b.geometry);
}

/// The nodes of an expansion have no scalars, so their kernels hold them.
void bake_scalars(Kernel& part, const Stack& arguments) {
  for (const int32_t argument : std::exchange(part.call.scalar_arguments, {})) {
    part.call.arguments[argument] = arguments[argument];
    if (part.implementation.method == Implementation::Method::Fill && !part.implementation.fill) {
      part.implementation.fill = arguments[argument].toScalar();
    }
  }
}

struct NoData final : rules::Tracer {
  bool draws_by_counter(const at::Tensor& /*tensor*/) override { return false; }
  int64_t batch_rows(const at::Tensor& /*tensor*/) override { return 0; }
  void give_data(const at::Tensor& /*tensor*/, const rules::Call& call) override {
    TORCH_INTERNAL_ASSERT(false, "wholebatch: an expansion calls ", call.op().operator_name());
  }
};

}  // namespace

/// The graph of one expansion, and the placeholders that stand for its values meanwhile.
class Parts {
 public:
  explicit Parts(const Kernel& whole) : whole_(whole) {}

  const Kernel& whole() const { return whole_; }

  at::Tensor add_leaf(const TensorType& type) {
    return placeholder(graph_.add_leaf(*input_kernel(type)));
  }

  void add_call(const Kernel& part, const c10::FunctionSchema& schema, Stack& stack) {
    std::vector<ValueId> operands;
    operands.reserve(part.call.operand_positions.size());
    for (const Position position : part.call.operand_positions) {
      operands.push_back(read(tensor_at(stack, position)));
    }
    ValueId value = add(part, operands);
    for (const int32_t operand : part.call.written) {
      write(tensor_at(stack, part.call.operand_positions[operand]), value++);
    }
    Stack returns = part.call.returns;
    unshare_lists(returns);
    for (const Position position : part.call.return_positions) {
      set_tensor_at(returns, position, placeholder(value++));
    }
    return_targets(schema, stack, returns);
    stack = std::move(returns);
  }

  /// What a view operator may be applied to. A leaf can be a view itself, so it is copied.
  at::Tensor viewable(const at::Tensor& tensor) {
    const ValueId value = memory_of(tensor).value;
    return is_leaf(value) ? placeholder(add(*copy_kernel(type(value)), {{value}})) : tensor;
  }

  /// Copies what is not yet a value of its own with the type of the result.
  void add_root(const at::Tensor& tensor) {
    const TensorType wanted = whole_.result_type(graph_.roots.size());
    TORCH_INTERNAL_ASSERT(tensor.defined() && tensor.sizes().equals(wanted.geometry.sizes));
    const ValueId value = read(tensor);
    const bool serves = graph_.producer(value).kind == Kernel::Kind::Compute &&
                        is_alike(type(value), wanted) &&
                        std::ranges::count(graph_.roots, value) == 0;
    graph_.roots.push_back(serves ? value : add(*copy_kernel(type(value), wanted), {{value}}));
  }

  ir::Graph finish() && { return std::move(graph_); }

 private:
  struct Memory {
    at::Tensor tensor;
    ValueId value;
  };

  bool is_leaf(ValueId id) const { return graph_.value(id).is_known; }

  TensorType type(ValueId id) const {
    return as_kernel(graph_.producer(id)).result_type(graph_.value(id).result);
  }

  ValueId add(const Kernel& kernel, std::span<const ValueId> operands) {
    return graph_.node(graph_.add(kernel, operands)).first_result;
  }

  at::Tensor placeholder(ValueId value) {
    const auto [geometry, element] = type(value);
    const c10::Storage storage = storage_without_data(geometry.span().end, element.device);
    memories_.push_back({tensor_over(storage, geometry, element), value});
    lock(storage, "wholebatch: the tensors of an expansion have no data");
    return memories_.back().tensor;
  }

  Memory& memory_of(const at::Tensor& tensor) {
    const auto found =
        std::ranges::find(memories_, id_of(tensor.storage()),
                          [](const Memory& memory) { return id_of(memory.tensor.storage()); });
    TORCH_INTERNAL_ASSERT(found != memories_.end());
    return *found;
  }

  ValueId read(const at::Tensor& tensor) {
    const ValueId base = memory_of(tensor).value;
    const TensorType view = type_of(tensor);
    return is_alike(view, type(base)) ? base : add(*view_kernel(type(base), view), {{base}});
  }

  void write(const at::Tensor& tensor, ValueId value) {
    ValueId& base = memory_of(tensor).value;
    TORCH_INTERNAL_ASSERT(!is_leaf(base));
    const TensorType view = type_of(tensor);
    base = is_alike(view, type(base)) ? value
                                      : add(*scatter_kernel(type(base), view), {{base, value}});
  }

  const Kernel& whole_;
  ir::Graph graph_;
  std::vector<Memory> memories_;
};

void Expander::expand(Kernel& kernel, const rules::Call& call, const OperatorInfo& info) {
  if (!info.entry->expand || !kernel.call.written.empty() ||
      !kernel.call.scalar_arguments.empty()) {
    return;
  }
  Parts parts(kernel);
  Stack arguments = call.arguments();
  unshare_lists(arguments);
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    set_tensor_at(arguments, kernel.call.operand_positions[i],
                  parts.add_leaf(kernel.call.operand_types[i]));
  }
  const auto close = c10::make_scope_exit(
      [this, outer = std::exchange(open_, &parts), lowering = std::exchange(lowering_, nullptr)] {
        open_ = outer;
        lowering_ = lowering;
      });
  rules::Returns returns;
  try {
    frontend_.intercept([&] { returns = info.entry->expand({call.op(), arguments}); });
  } catch (const std::exception&) {
    // A meta kernel lets some faulty calls pass. The real one will say what is wrong.
    frontend_.rethrow_interrupt();
    return;
  }
  if (returns) {
    for (const Position position : kernel.call.return_positions) {
      parts.add_root(tensor_at(*returns, position));
    }
    kernel.expansion = std::make_shared<ir::Graph>(std::move(parts).finish());
  }
}

void Expander::dispatch(const c10::OperatorHandle& op, Stack& stack) {
  const std::shared_ptr<const OperatorInfo> info = operator_info(op);
  const rules::Call call(op, stack);
  if (info->role == Role::Composite) {
    frontend_.intercept([&] { call_composite(op, stack); });
  } else if (info->role == Role::View) {
    const at::Tensor base = open_->viewable(stack[0].toTensor());
    // These two were given strides that hold for the operand, and perhaps not for its copy.
    TORCH_INTERNAL_ASSERT(!call.has("stride") || base.strides() == stack[0].toTensor().strides());
    stack[0] = base;
    op.callBoxed(stack);
  } else if (!lower(*info, op, stack)) {
    TORCH_INTERNAL_ASSERT(info->role == Role::Compute && !info->draws(call));
    const std::shared_ptr<Kernel> part = infer_kernel(call, *info, {});
    TORCH_INTERNAL_ASSERT(part != nullptr);
    bake_scalars(*part, stack);
    part->call.part_of = open_->whole().call.op;
    expand(*part, call, *info);
    open_->add_call(*part, op.schema(), stack);
  }
}

bool Expander::lower(const OperatorInfo& info, const c10::OperatorHandle& op, Stack& stack) {
  if (!info.entry->lower || lowering_ == &info) {
    return false;
  }
  const auto restore =
      c10::make_scope_exit([this, outer = std::exchange(lowering_, &info)] { lowering_ = outer; });
  NoData tracer;
  rules::Returns returns;
  frontend_.intercept([&] { returns = info.entry->lower({op, stack}, tracer); });
  if (returns) {
    stack = std::move(*returns);
  }
  return returns.has_value();
}

}  // namespace wholebatch::record
