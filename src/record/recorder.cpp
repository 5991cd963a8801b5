#include "record/recorder.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include "aten/internals.h"
#include "record/infer.h"
#include "wholebatch/errors.h"

namespace wholebatch::record {
namespace {

using Role = OperatorInfo::Role;

/// A result of this size waits even with no traced operand, so that it can be made in pieces.
constexpr int64_t kLargeBytes = int64_t{1} << 18;
/// So does a smaller copy of a weight, so that it need not live as long as the step.
constexpr int64_t kWeightBytes = int64_t{1} << 14;
/// Even an overdrawn block makes a smaller result at once, since steps often read those.
constexpr int64_t kSmallBytes = 4096;

/// Whether two elements may have one address, as in the results of `expand` and `unfold`.
bool overlaps_itself(const at::Tensor& tensor) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> steps;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) {
      steps.emplace_back(tensor.stride(dim), tensor.size(dim));
    }
  }
  std::ranges::sort(steps);
  for (int64_t last = 0; const auto& [stride, size] : steps) {
    if (stride <= last) {
      return true;
    }
    last += stride * (size - 1);
  }
  return false;
}

/// Whether a call reads memory that it writes, in a way that kernels refuse, as `h -= h[0]` does.
/// A node never sees that, since its operands are values of their own.
bool target_overlaps_operand(const rules::Call& call, const OperatorInfo& info,
                             std::span<const Position> positions) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return is_strided(tensor) && tensor.is_non_overlapping_and_dense();
  };
  for (const Position written : positions) {
    if (written.item >= 0 || !info.writes[written.index]) {
      continue;
    }
    const at::Tensor target = tensor_at(call.arguments(), written);
    const auto overlaps = [&](Position position) {
      const at::Tensor operand = tensor_at(call.arguments(), position);
      if (position.index == written.index || !is_dense(target) || !is_dense(operand) ||
          id_of(operand.storage()) != id_of(target.storage())) {
        return false;
      }
      const ir::Geometry read = geometry_of(operand);
      const ir::Geometry changed = geometry_of(target);
      const bool may_be_target = !call.has("index") && !call.has("indices");
      return read.span().overlaps(changed.span()) &&
             !(may_be_target && read.span() == changed.span() && read.strides == changed.strides);
    };
    if (std::ranges::any_of(positions, overlaps)) {
      return true;
    }
  }
  return false;
}

/// Whether an operator on lists writes memory that another item of them shows, as when a tied
/// weight is listed twice. Its items take turns, where a node's operands are all read first.
bool items_interfere(const Stack& stack, std::span<const Position> positions,
                     const std::vector<bool>& writes) {
  std::unordered_multimap<StorageId, std::pair<int32_t, ir::Span>> written;
  for (const Position position : positions) {
    if (position.item >= 0 && writes[position.index]) {
      const at::Tensor target = tensor_at(stack, position);
      written.insert({id_of(target.storage()), {position.item, geometry_of(target).span()}});
    }
  }
  return !written.empty() && std::ranges::any_of(positions, [&](Position position) {
    const at::Tensor operand = tensor_at(stack, position);
    const ir::Span span = geometry_of(operand).span();
    const auto [first, last] = written.equal_range(id_of(operand.storage()));
    return std::any_of(first, last, [&](const auto& entry) {
      return entry.second.first != position.item && entry.second.second.overlaps(span);
    });
  });
}

/// Whether a real tensor holds 0, 1, 2, ... along its one long dimension.
bool counts_up(const at::Tensor& index) {
  const auto sizes = index.sizes();
  if (index.scalar_type() != at::kLong || index.is_meta() || index.numel() < 2 ||
      std::ranges::find(sizes, index.numel()) == sizes.end()) {
    return false;
  }
  const KernelScope scope;
  const at::Tensor host = index.cpu().contiguous();
  int64_t next = 0;
  return std::ranges::all_of(std::span(host.const_data_ptr<int64_t>(), host.numel()),
                             [&](int64_t value) { return value == next++; });
}

int64_t made_bytes(const Kernel& kernel) {
  int64_t made = 0;
  for (size_t result = kernel.call.written.size(); result < kernel.results.size(); ++result) {
    made += kernel.results[result].geometry.bytes();
  }
  return made;
}

/// Whether a call with no traced operand should wait all the same.
bool is_worth_waiting(const Kernel& kernel, const Stack& stack) {
  // Each task of a meta-batch starts from a clone of the parameters, and should not hold it early.
  if (kernel.implementation.method == Implementation::Method::Copy && kernel.call.written.empty() &&
      kernel.call.grad_mode && stack[0].toTensor().requires_grad() &&
      kernel.operands.back().reusable) {
    return !kernel.elements[0].device.is_meta();
  }
  // Autocast makes such a buffer for an RNN's weights, and has cuDNN find their places by pointer.
  if (kernel.name == "aten::zeros" && kernel.elements[0].device.is_cuda() &&
      kernel.results[0].geometry.rank() == 1) {
    return false;
  }
  // Memory that PyTorch does not own can be refilled, and copying it is how users guard against
  // that.
  int64_t borrowed = 0;
  for (const Position position : kernel.call.operand_positions) {
    const at::Tensor operand = tensor_at(stack, position);
    borrowed += operand.storage().resizable() ? 0 : operand.numel();
  }
  return made_bytes(kernel) >= kLargeBytes && !kernel.elements[0].device.is_meta() &&
         !kernel.rule.factors.empty() && kernel.results[0].geometry.numel() > 4 * borrowed;
}

/// Whether the call casts a parameter, as autocast does, or unpacks a quantised weight.
bool copies_weight(const Kernel& kernel, const Stack& stack, bool has_custom_rule) {
  if (!kernel.call.written.empty() || kernel.operands.empty() ||
      made_bytes(kernel) < kWeightBytes || kernel.elements[0].device.is_meta()) {
    return false;
  }
  const at::Tensor first = tensor_at(stack, kernel.call.operand_positions[0]);
  // The scales of a quantised weight are repeated for each element of their block.
  constexpr int64_t kLeastRepeats = 16;
  if (kernel.name == "aten::clone" && first.storage().resizable() &&
      made_bytes(kernel) >= kLeastRepeats * geometry_of(first).span().size()) {
    return true;
  }
  if (first.scalar_type() == at::kByte || first.scalar_type() == at::kChar) {
    return has_custom_rule || (!kernel.rule.factors.empty() && first.storage().resizable() &&
                               first.dim() <= 2 && first.device() == kernel.elements[0].device);
  }
  return kernel.name == "aten::_to_copy" && first.requires_grad() && first.is_leaf() &&
         first.scalar_type() != kernel.elements[0].dtype;
}

bool works_on_lists(std::string_view name) {
  return name.starts_with("aten::_foreach_") || name.starts_with("aten::_fused_ada") ||
         name.starts_with("aten::_fused_sgd");
}

/// Whether the call is such a write as an optimizer makes. Made at once, it would need a copy of
/// the old value. See Note [Deliveries].
bool updates_state(const Kernel& kernel, const Stack& stack) {
  // Lent memory may be written through NumPy next. A parameter's is more likely a mapped file.
  const auto is_safe = [&](size_t index) {
    const at::Tensor operand = tensor_at(stack, kernel.call.operand_positions[index]);
    return operand.storage().resizable() ||
           (operand.requires_grad() && !kernel.operands[index].shape_only);
  };
  const bool is_elementwise =
      kernel.implementation.takes_any_strides || works_on_lists(kernel.name);
  return !kernel.call.written.empty() && is_elementwise && !kernel.elements[0].device.is_meta() &&
         kernel.results[0].geometry.bytes() >= kSmallBytes &&
         std::ranges::all_of(std::views::iota(size_t{0}, kernel.operands.size()), is_safe);
}

/// Whether the call wants no more of real operands than their shapes, as in `x.to("meta")`.
bool leaves_for_meta(const rules::Call& call) {
  return call.has("device") && call["device"].isDevice() && call["device"].toDevice().is_meta() &&
         call.has("self") && call["self"].isTensor() && is_strided(call.tensor("self")) &&
         !call.tensor("self").is_meta();
}

/// `torch.save` brings a device's storage to the host in this way, and then reads it by pointer.
bool downloads_storage(const rules::Call& call, const OperatorInfo& info) {
  const auto is_storage = [&](const char* name) {
    const at::Tensor bytes = call.tensor(name);
    return is_strided(bytes) && bytes.scalar_type() == at::kByte && bytes.dim() == 1 &&
           bytes.nbytes() == bytes.storage().nbytes();
  };
  return info.name == "aten::copy_" && is_storage("self") && is_storage("src") &&
         call.tensor("self").is_cpu() && call.tensor("src").is_cuda();
}

}  // namespace

void Recorder::dispatch(const c10::OperatorHandle& op, Stack& stack) {
  if (expander_.is_open()) {
    expander_.dispatch(op, stack);
    return;
  }
  const std::shared_ptr<const OperatorInfo> info = operator_info(op);
  if (const auto leaf = leaf_being_accumulated()) {
    journal_.remember_grad(*leaf);
  }
  Pending pending{op, *info, stack, tensor_positions(stack)};
  for (const Position position : pending.positions) {
    const at::Tensor operand = pending.operand(position);
    settle_twins(operand, info->name);
    pending.is_traced |= storages_.is_traced(operand);
    if (is_strided(operand) && !storages_.is_pending(operand)) {
      check_unlocked(operand.storage());  // Dropped, or another block's.
      runner_.use_device(operand.device());
    }
  }
  switch (info->role) {
    case Role::Composite:
      frontend_.intercept([&] { call_composite(op, stack); });
      break;
    case Role::Query:
      if (pending.is_traced && info->name == "aten::is_pinned") {  // Its kernel takes the pointer.
        stack = {is_pinned(stack[0].toTensor().storage())};
      } else {
        op.callBoxed(stack);
      }
      break;
    case Role::View:
      view(pending);
      break;
    case Role::Metadata:
      change_metadata(pending);
      break;
    default: {
      const std::vector<at::Tensor> targets =
          info->counts_own_writes ? stack[0].toTensorVector() : std::vector<at::Tensor>();
      compute(pending);
      std::ranges::for_each(targets, bump_version);
    }
  }
}

bool Recorder::should_wait(const Pending& pending, const Kernel& kernel) const {
  return is_worth_waiting(kernel, pending.stack) ||
         (!is_atomic_ && updates_state(kernel, pending.stack)) ||
         (frontend_.sees_pointers() &&
          copies_weight(kernel, pending.stack, pending.info.custom != nullptr));
}

/// An optimizer's operators on lists would tie all parameters together. See Note [Deliveries].
// NOLINTNEXTLINE(misc-no-recursion): the calls of single items are not taken apart again
bool Recorder::compute_by_item(Pending& pending) {
  const rules::Call call = pending.call();
  if (!works_on_lists(pending.info.name) || pending.info.role != Role::Compute ||
      !pending.stack[0].isTensorList() || (call.has("scalars") && call["scalars"].isTensor())) {
    return false;
  }
  const size_t count = pending.stack[0].toListRef().size();
  const auto fits = [&](const c10::IValue& value) {
    return !value.isList() || value.toListRef().empty() || value.toListRef().size() == count;
  };
  if (count < 2 || !std::ranges::all_of(pending.stack, fits)) {
    return false;
  }
  Stack returns;
  for (size_t item = 0; item < count; ++item) {
    Stack stack = pending.stack;
    for (c10::IValue& value : stack) {
      if (value.isList() && !value.toListRef().empty()) {
        c10::List<c10::IValue> one(value.toList().elementType());
        one.push_back(value.toListRef()[item]);
        value = one;
      }
    }
    Pending single{pending.op, pending.info, stack, tensor_positions(stack)};
    single.is_traced = std::ranges::any_of(single.positions, [&](Position position) {
      return storages_.is_traced(single.operand(position));
    });
    compute(single);
    returns.resize(stack.size(), c10::IValue());
    for (size_t i = 0; i < stack.size(); ++i) {
      returns[i] = item == 0 ? c10::IValue(c10::List<at::Tensor>()) : returns[i];
      returns[i].toTensorList().append(stack[i].toTensorList());
    }
  }
  pending.stack = std::move(returns);
  return true;
}

// NOLINTNEXTLINE(misc-no-recursion): as above
void Recorder::compute(Pending& pending) {
  if (!is_atomic_ && compute_by_item(pending)) {
    return;
  }
  if (pending.is_traced && leaves_for_meta(pending.call())) {
    c10::IValue& self = pending.stack[pending.call().index("self")];
    const at::Tensor real = self.toTensor();
    self = meta_tensor(real.sizes(), real.strides(), real.scalar_type());
    pending.op.callBoxed(pending.stack);
    return;
  }
  if (runs_at_once_ || downloads_storage(pending.call(), pending.info) ||
      target_overlaps_operand(pending.call(), pending.info, pending.positions)) {
    run_at_once(pending);
    return;
  }
  if (pending.is_traced &&
      (lower(pending) || (pending.info.role == Role::Out && write_out(pending)))) {
    return;
  }
  std::exception_ptr failure;
  const KernelPtr kernel = can_record(pending) ? kernel_for(pending, failure) : nullptr;
  if (kernel && (pending.is_traced || should_wait(pending, *kernel))) {
    runner_.is_overdrawn() ? record_overdrawn(pending, *kernel) : record(pending, *kernel);
    return;
  }
  if (kernel && kernel->call.written.empty()) {
    if (!runs_in_budget(pending, *kernel)) {
      record_overdrawn(pending, *kernel);
    }
    return;
  }
  try {
    run_at_once(pending);
  } catch (const BudgetError&) {
    // If the meta kernel found fault with the call, that is the better explanation.
    if (failure) {
      std::rethrow_exception(failure);
    }
    throw;
  }
}

bool Recorder::runs_in_budget(Pending& pending, const Kernel& kernel) {
  const bool is_deferred = runner_.is_overdrawn() && made_bytes(kernel) >= kSmallBytes &&
                           !kernel.elements[0].device.is_meta();
  return !is_deferred && runner_.try_at_once(pending.info.name, [&] { run_at_once(pending); });
}

// See Note [Overdraft].
void Recorder::record_overdrawn(Pending& pending, const Kernel& kernel) {
  const auto would_be_traced = [&](Position position) {
    const at::Tensor operand = pending.operand(position);
    return storages_.is_traced(operand) && !deferrals_.contains(operand.storage());
  };
  if (std::ranges::any_of(pending.positions, would_be_traced) || should_wait(pending, kernel)) {
    for (const Position position : pending.positions) {
      deferrals_.hold(pending.operand(position).storage(), pending.info.writes[position.index]);
    }
    record(pending, kernel);
    return;
  }
  record(pending, kernel);
  for (const Position position : kernel.call.return_positions) {
    deferrals_.add(tensor_at(pending.stack, position).storage());
  }
  runner_.count_deferred(deferrals_.most_bytes());
}

bool Recorder::lower(Pending& pending) {
  const auto is_dense_array = [&](Position position) {
    return is_strided(pending.operand(position));
  };
  const rules::Entry& entry = *pending.info.entry;
  const rules::Lowering& lowering =
      std::ranges::all_of(pending.positions, is_dense_array) ? entry.lower : entry.lower_sparse;
  if (!lowering || lowering_ == &pending.info || pending.info.role == Role::Out) {
    return false;
  }
  const OperatorInfo* outer = std::exchange(lowering_, &pending.info);
  const std::string* attributed = trace_.attribute_to(&pending.info.name);
  const auto restore = c10::make_scope_exit([&] {
    lowering_ = outer;
    trace_.attribute_to(attributed);
  });
  rules::Returns returns;
  frontend_.intercept([&] { returns = lowering(pending.call(), *this); });
  if (!returns) {
    return false;
  }
  std::vector<at::Tensor> results;
  for (const Position position : tensor_positions(*returns)) {
    results.push_back(tensor_at(*returns, position));
  }
  note_history(pending, /*is_split=*/false, results);
  pending.stack = std::move(*returns);
  return true;
}

bool Recorder::can_record(const Pending& pending) const {
  // The meta kernels of quantization return plain tensors.
  if (pending.info.role != Role::Compute || pending.info.draws(pending.call()) ||
      pending.info.name.starts_with("aten::quantize_")) {
    return false;
  }
  const auto can_wait = [&](Position position) {
    const at::Tensor operand = pending.operand(position);
    if (!is_strided(operand) || (operand.is_meta() && !pending.is_traced)) {
      return false;
    }
    const Tracked* tracked = storages_.find(operand);
    const bool is_exposed = tracked != nullptr && tracked->is_exposed;
    return !pending.info.writes[position.index] || (!overlaps_itself(operand) && !is_exposed);
  };
  return std::ranges::all_of(pending.positions, can_wait) &&
         !items_interfere(pending.stack, pending.positions, pending.info.writes);
}

KernelPtr Recorder::kernel_for(const Pending& pending, std::exception_ptr& failure) {
  std::vector<int32_t> counters;
  for (int32_t i = 0; i < std::ssize(pending.positions) && pending.info.entry->looks_for_counters;
       ++i) {
    const at::Tensor operand = pending.operand(pending.positions[i]);
    if (pending.positions[i].index > 0 && !storages_.is_pending(operand) && counts_up(operand)) {
      counters.push_back(i);
    }
  }
  try {
    return call_kernel(pending.call(), pending.info, std::move(counters), expander_);
  } catch (const c10::NotImplementedError&) {
    return nullptr;
  } catch (const std::exception&) {
    frontend_.rethrow_interrupt();
    // The real kernel either does better, or says what is wrong in the words that users know.
    failure = pending.info.checks_shapes ? std::current_exception() : nullptr;
    return nullptr;
  }
}

void Recorder::record(Pending& pending, const Kernel& kernel) {
  std::ranges::for_each(kernel.elements,
                        [&](const Element& element) { runner_.use_device(element.device); });
  c10::SmallVector<ValueId, 8> operands;
  for (const Position position : pending.positions) {
    operands.push_back(storages_.read(pending.operand(position)));
  }
  c10::SmallVector<c10::IValue, 2> scalars;
  for (const int32_t argument : kernel.call.scalar_arguments) {
    scalars.push_back(pending.stack[argument]);
  }
  // A backward, which has several results, repeats the draw of its forward.
  if (kernel.slicing.window_argument >= 0 && kernel.results.size() == 1) {
    runner_.drew_by_counter();
  }
  // Values never change, so an exact copy of one is the value itself.
  const ir::Graph& graph = trace_.graph();
  const bool is_same = kernel.implementation.method == Implementation::Method::Copy &&
                       kernel.operands.back().reusable &&
                       graph.producer(operands.back()).kind == Kernel::Kind::Compute;
  ValueId value = is_same ? operands.back() : trace_.add(kernel, operands, scalars);
  const bool is_split = !kernel.results.empty() && trace_.choice(graph.value(value).node).cut;

  c10::SmallVector<at::Tensor, 4> results;
  for (const int32_t operand : kernel.call.written) {
    storages_.write(results.emplace_back(pending.operand(pending.positions[operand])), value++);
  }
  Stack returns = kernel.call.returns;
  unshare_lists(returns);
  for (const Position position : kernel.call.return_positions) {
    set_tensor_at(returns, position, results.emplace_back(storages_.make_placeholder(value++)));
  }
  return_targets(pending.op.schema(), pending.stack, returns);
  note_history(pending, is_split, results);
  pending.stack = std::move(returns);
}

void Recorder::note_history(const Pending& pending, bool is_split,
                            std::span<const at::Tensor> results) {
  const bool differentiates = std::ranges::any_of(pending.positions, [&](Position position) {
    const at::Tensor operand = pending.operand(position);
    const Tracked* tracked = storages_.find(operand);
    return operand.requires_grad() &&
           (is_split || (tracked != nullptr && tracked->differentiates_batch));
  });
  for (const at::Tensor& result : results) {
    if (Tracked* tracked =
            differentiates && at::GradMode::is_enabled() ? storages_.find(result) : nullptr) {
      tracked->differentiates_batch = true;
    }
  }
}

void Recorder::split(const at::Tensor& tensor, int64_t dim) {
  const int64_t rows = tensor.size(dim);
  const ir::Layout batch =
      rows > 1 && tensor.numel() > 0
          ? ir::Layout{static_cast<int32_t>(dim), static_cast<int32_t>(rows), 1}
          : ir::Layout{};
  settle_twins(tensor, "split");
  if (!storages_.is_pending(tensor) || !storages_.mark_pending(tensor, batch)) {
    prepare_split(tensor).marks.add(geometry_of(tensor), batch);
  }
}

Tracked& Recorder::prepare_split(const at::Tensor& tensor) {
  settle_twins(tensor, "split");
  if (!storages_.is_pending(tensor)) {
    check_unlocked(tensor.storage());
  }
  Tracked& tracked = storages_.track(tensor);
  settle(tracked, "split");
  if (const auto source = tracked.source.lock()) {
    source->checksums.clear();  // A loader may have refilled it.
  }
  return tracked;
}

int64_t Recorder::batch_rows(const at::Tensor& tensor) {
  return storages_.is_traced(tensor) ? trace_.batch(storages_.read(tensor)).rows : 0;
}

bool Recorder::draws_by_counter(const at::Tensor& tensor) {
  return random_ == Random::Counter && storages_.is_traced(tensor) &&
         trace_.descent(storages_.read(tensor)) != Descent::None;
}

}  // namespace wholebatch::record
