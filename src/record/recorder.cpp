#include "record/recorder.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include "aten/internals.h"
#include "wholebatch/errors.h"

namespace wholebatch::record {
namespace {

using Role = OperatorInfo::Role;

/// A result of this size waits even with no traced operand, so that it can be made in pieces.
constexpr int64_t kLargeBytes = int64_t{1} << 18;

bool overlaps_itself(const at::Tensor& tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) == 0) {
      return true;
    }
  }
  return false;
}

/// Whether an operator on lists writes memory that another item of them shows, as when a tied
/// weight is listed twice. Its items take turns, where a node's operands are all read first.
bool items_interfere(const Stack& stack, std::span<const Position> positions,
                     const std::vector<bool>& writes) {
  std::unordered_multimap<const c10::StorageImpl*, std::pair<int32_t, plan::Span>> written;
  for (const Position position : positions) {
    if (position.item >= 0 && writes[position.index]) {
      const at::Tensor target = tensor_at(stack, position);
      written.insert(
          {target.storage().unsafeGetStorageImpl(), {position.item, geometry_of(target).span()}});
    }
  }
  return !written.empty() && std::ranges::any_of(positions, [&](Position position) {
    const at::Tensor operand = tensor_at(stack, position);
    const plan::Span span = geometry_of(operand).span();
    const auto [first, last] = written.equal_range(operand.storage().unsafeGetStorageImpl());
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

/// Whether a call with no traced operand should wait all the same.
bool should_wait(const Kernel& kernel, const Stack& stack) {
  int64_t made = 0;
  for (size_t result = kernel.written.size(); result < kernel.results.size(); ++result) {
    made += kernel.results[result].geometry.bytes();
  }
  // Memory that PyTorch does not own can be refilled, and copying it is how users guard against
  // that.
  int64_t borrowed = 0;
  for (const Position position : kernel.operand_positions) {
    const at::Tensor operand = tensor_at(stack, position);
    borrowed += operand.storage().resizable() ? 0 : operand.numel();
  }
  return made >= kLargeBytes && !kernel.elements[0].device.is_meta() &&
         !kernel.rule.factors.empty() && kernel.results[0].geometry.numel() > 4 * borrowed;
}

bool grows_storage(const rules::Call& call) {
  const at::Tensor self = call.tensor("self");
  const bool by_size = call.has("size");
  if (!call.op().schema().name().starts_with("aten::resize") || !is_strided(self)) {
    return false;
  }
  const int64_t numel = by_size ? c10::multiply_integers(call["size"].toIntVector())
                                : call.tensor("the_template").numel();
  return (self.storage_offset() + numel) * self.element_size() >
         static_cast<int64_t>(self.storage().nbytes());
}

/// `set_` looks at the data of both storages unless they are one, so it is given its storage first.
void set_storage(const rules::Call& call, Stack& stack) {
  const at::Tensor self = call.tensor("self");
  const c10::Storage before = self.storage();
  c10::Storage after = storage_without_data(0, before.device());
  if (call.has("source")) {
    const c10::IValue& source = call["source"];
    after = source.isTensor() ? source.toTensor().storage() : source.toStorage();
  }
  if (after.device() == before.device()) {
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(after));
  }
  try {
    call.op().callBoxed(stack);
  } catch (...) {
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(before);
    throw;
  }
}

/// Puts a result into an `out=` argument. One of another shape takes the result's strides too.
void deliver(const at::Tensor& result, const at::Tensor& out) {
  if (out.has_storage() && out.storage().nbytes() == 0) {
    out.set_(result);
    return;
  }
  if (out.sizes() != result.sizes()) {
    out.resize_(result.sizes()).as_strided_(result.sizes(), result.strides());
  }
  out.copy_(result);
}

/// Whether the call wants no more of real operands than their shapes, as in `x.to("meta")`.
bool leaves_for_meta(const rules::Call& call) {
  return call.has("device") && call["device"].isDevice() && call["device"].toDevice().is_meta() &&
         call.has("self") && call["self"].isTensor() && is_strided(call.tensor("self")) &&
         !call.tensor("self").is_meta();
}

}  // namespace

void Recorder::dispatch(const c10::OperatorHandle& op, Stack& stack) {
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
      check_unlocked(*operand.storage().unsafeGetStorageImpl());  // Dropped, or another block's.
      runner_.use_device(operand.device());
    }
  }
  switch (info->role) {
    case Role::Composite:
      frontend_.intercept([&] { call_composite(op, stack); });
      break;
    case Role::Query:
      op.callBoxed(stack);
      break;
    case Role::View:
      view(pending);
      break;
    case Role::Metadata:
      change_metadata(pending);
      break;
    default:
      compute(pending);
  }
}

// See Note [Segments]. A view's own kernel does all that is needed.
void Recorder::view(Pending& pending) {
  const at::Tensor base =
      pending.positions.empty() ? at::Tensor() : pending.operand(pending.positions[0]);
  pending.op.callBoxed(pending.stack);
  if (!base.defined()) {
    return;
  }
  // The kernels of sparse and nested tensors reach their dense parts with no operator.
  const auto& first = pending.stack[0];
  if (first.isTensor() && is_strided(first.toTensor()) != is_strided(base)) {
    expose(is_strided(base) ? base : first.toTensor(), pending.info.name);
  } else if (pending.is_traced) {
    note_lossy_views(pending, base);
  }
}

void Recorder::note_lossy_views(const Pending& pending, const at::Tensor& base) {
  Tracked* tracked = storages_.find(base);
  if (tracked == nullptr || tracked->segments.size() != 1) {
    return;
  }
  const Segment& segment = tracked->segments[0];
  const plan::Layout batch = trace_.graph().value(segment.value).batch[0];
  for (const Position position :
       batch ? tensor_positions(pending.stack) : std::vector<Position>()) {
    const at::Tensor result = tensor_at(pending.stack, position);
    if (result.is_alias_of(base) && result.numel() > 0) {
      plan::Geometry view = geometry_of(result);
      plan::Geometry within = view;
      within.offset -= segment.span.begin / view.itemsize;
      if (within.offset >= 0 &&
          !plan::view_rule(trace_.graph().type(segment.value).geometry, within)
               .cut_for_operand(0, batch)) {
        tracked->lossy_views.emplace_back(std::move(view),
                                          Site{pending.info.name, frontend_.where()});
      }
    }
  }
}

void Recorder::change_metadata(Pending& pending) {
  const at::Tensor self = pending.stack[0].toTensor();
  remember_data(self);
  if (Tracked* tracked = storages_.find(self);
      tracked != nullptr && grows_storage(pending.call())) {
    settle(*tracked, pending.info.name);
  }
  if (pending.info.name == "aten::set_" && is_strided(self)) {
    set_storage(pending.call(), pending.stack);
  } else {
    pending.op.callBoxed(pending.stack);
  }
}

void Recorder::remember_data(const at::Tensor& tensor) {
  Tracked* tracked = storages_.find(tensor);
  if (tracked == nullptr || tracked->birth == Tracked::Birth::Before) {
    journal_.remember_data(tensor);
  }
  if (tracked != nullptr) {
    storages_.protect(*tracked, {});  // The tensor's version no longer speaks for this storage.
  }
}

void Recorder::compute(Pending& pending) {
  if (pending.is_traced && leaves_for_meta(pending.call())) {
    const at::Tensor self = pending.call().tensor("self");
    pending.stack[pending.call().index("self")] = at::Tensor(
        at::detail::empty_strided_meta(self.sizes(), self.strides(), self.scalar_type()));
    pending.op.callBoxed(pending.stack);
    return;
  }
  if (pending.is_traced &&
      (lower(pending) || (pending.info.role == Role::Out && write_out(pending)))) {
    return;
  }
  std::exception_ptr failure;
  const KernelPtr kernel = can_record(pending) ? kernel_for(pending, failure) : nullptr;
  if (kernel && (pending.is_traced || should_wait(*kernel, pending.stack))) {
    record(pending, *kernel);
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

bool Recorder::lower(Pending& pending) {
  const auto is_dense_array = [&](Position position) {
    return is_strided(pending.operand(position));
  };
  if (!pending.info.entry->lower || lowering_ == &pending.info || pending.info.role == Role::Out ||
      !std::ranges::all_of(pending.positions, is_dense_array)) {
    return false;
  }
  const OperatorInfo* outer = std::exchange(lowering_, &pending.info);
  const std::string* attributed = trace_.attribute_to(&pending.info.name);
  const auto restore = c10::make_scope_exit([&] {
    lowering_ = outer;
    trace_.attribute_to(attributed);
  });
  rules::Returns returns;
  frontend_.intercept([&] { returns = pending.info.entry->lower(pending.call(), *this); });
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

/// An `out=` call is its functional form and a copy.
bool Recorder::write_out(Pending& pending) {
  const auto& functional = pending.info.functional;
  if (!functional) {
    return false;
  }
  const auto inputs = static_cast<ptrdiff_t>(functional->schema().arguments().size());
  Stack results(pending.stack.begin(), pending.stack.begin() + inputs);
  Stack outs(pending.stack.begin() + inputs, pending.stack.end());
  if (!std::ranges::all_of(outs, &c10::IValue::isTensor)) {
    return false;
  }
  bool done = false;
  frontend_.intercept([&] {
    functional->callBoxed(results);
    // With another dtype some operators compute differently, and others refuse.
    const auto dtype = [](const c10::IValue& value) { return value.toTensor().scalar_type(); };
    done = pending.info.is_seeded || std::ranges::equal(results, outs, {}, dtype, dtype);
    for (size_t i = 0; done && i < outs.size(); ++i) {
      deliver(results[i].toTensor(), outs[i].toTensor());
    }
  });
  if (done) {
    pending.stack = std::move(outs);
  }
  return done;
}

bool Recorder::can_record(const Pending& pending) const {
  if (pending.info.role != Role::Compute || pending.info.draws(pending.call())) {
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
    if (pending.positions[i].item >= 0 && !storages_.is_pending(operand) && counts_up(operand)) {
      counters.push_back(i);
    }
  }
  try {
    return call_kernel(pending.call(), pending.info, std::move(counters));
  } catch (const c10::NotImplementedError&) {
    return nullptr;
  } catch (const std::exception&) {
    frontend_.rethrow_interrupt();
    // The real kernel either does better, or says what is wrong in the words that users know.
    failure = pending.info.is_dynamic ? nullptr : std::current_exception();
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
  for (const int32_t argument : kernel.scalar_arguments) {
    scalars.push_back(pending.stack[argument]);
  }
  if (kernel.window_argument >= 0) {
    runner_.drew_by_counter();
  }
  // Values never change, so an exact copy of one is the value itself.
  const plan::Graph& graph = trace_.graph();
  const bool is_same = kernel.method == Kernel::Method::Copy && kernel.operands.back().reusable &&
                       graph.producer(operands.back()).kind == Kernel::Kind::Compute;
  ValueId value = is_same ? operands.back() : trace_.add(kernel, operands, scalars);
  const bool is_split = !kernel.results.empty() && graph.node(graph.value(value).node).cut;

  c10::SmallVector<at::Tensor, 4> results;
  for (const int32_t operand : kernel.written) {
    storages_.write(results.emplace_back(pending.operand(pending.positions[operand])), value++);
  }
  Stack returns = kernel.returns;
  unshare_lists(returns);
  for (const Position position : kernel.return_positions) {
    set_tensor_at(returns, position, results.emplace_back(storages_.make_placeholder(value++)));
  }
  const c10::FunctionSchema& schema = pending.op.schema();
  for (size_t i = 0; i < returns.size(); ++i) {
    if (const c10::AliasInfo* alias = schema.returns()[i].alias_info()) {
      const auto is_target = [&](const c10::Argument& a) {
        return a.alias_info() != nullptr && *a.alias_info() == *alias;
      };
      returns[i] = pending.stack.at(std::ranges::find_if(schema.arguments(), is_target) -
                                    schema.arguments().begin());
    }
  }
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
  const plan::Layout batch =
      rows > 1 && tensor.numel() > 0
          ? plan::Layout{static_cast<int32_t>(dim), static_cast<int32_t>(rows), 1}
          : plan::Layout{};
  settle_twins(tensor, "split");
  if (!storages_.is_pending(tensor)) {
    check_unlocked(*tensor.storage().unsafeGetStorageImpl());
  } else if (storages_.mark_pending(tensor, batch)) {
    return;
  }
  Tracked& tracked = storages_.track(tensor);
  settle(tracked, "split");
  tracked.marks.add(geometry_of(tensor), batch);
  if (const auto source = tracked.source.lock()) {
    source->checksums.clear();  // A loader may have refilled it.
  }
}

bool Recorder::has_batch_in(const at::Tensor& tensor, const std::vector<int64_t>& dims) {
  const plan::Layout batch = trace_.graph().value(storages_.read(tensor)).batch[0];
  return batch && std::ranges::find(dims, batch.dim) != dims.end();
}

bool Recorder::draws_by_counter(const at::Tensor& tensor) {
  return random_ == Random::Counter && storages_.is_traced(tensor) &&
         trace_.descent(storages_.read(tensor)) != Descent::None;
}

}  // namespace wholebatch::record
