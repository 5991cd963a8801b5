// The exact fallback: a call that cannot be recorded gets real operands and runs where it stands.

#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "aten/internals.h"
#include "passes/track.h"
#include "record/recorder.h"

namespace wholebatch::record {
namespace {

using Role = OperatorInfo::Role;

bool has_memory(const at::Tensor& tensor) { return is_strided(tensor) && !tensor.is_meta(); }

/// These make their operands the parts of their result, although their schemas do not say so.
bool builds_sparse_tensor(const std::string& name) {
  return name.starts_with("aten::_sparse_") && name.find("_tensor") != std::string::npos;
}

/// The dense tensors that hold this one's data.
std::vector<at::Tensor> dense_parts(const at::Tensor& tensor) {
  if (has_memory(tensor)) {
    return {tensor};
  }
  const KernelScope scope;
  switch (tensor.layout()) {
    case at::kSparse:
      return {tensor._indices(), tensor._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    default:
      return {};
  }
}

/// Those in lists of lists, as the outputs of `all_gather` are.
std::vector<at::Tensor> nested_tensors(const Stack& stack) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : stack) {
    for (const c10::IValue& item :
         value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>()) {
      if (item.isTensorList()) {
        std::ranges::copy(item.toTensorVector(), std::back_inserter(tensors));
      }
    }
  }
  return tensors;
}

int64_t heap_bytes(const rules::Call& call, const OperatorInfo& info) {
  if (!info.entry->heap || !call["0"].isTensor()) {
    return 0;
  }
  const at::Tensor first = call.tensor("0");
  return is_strided(first) && first.is_cpu() ? info.entry->heap(call).bytes(first.numel()) : 0;
}

}  // namespace

ir::Layout Recorder::Lineage::batch_in(const at::Tensor& result, bool is_dynamic) const {
  const ir::Layout guess = passes::guess_layout(sizes, batch, result.sizes().vec());
  if (batch && !guess && is_dynamic && result.dim() > 0 && result.size(0) > 1 &&
      result.size(0) <= INT32_MAX) {
    return {0, static_cast<int32_t>(result.size(0)), 1};  // The rows that a mask selected.
  }
  return guess;
}

Recorder::Lineage Recorder::lineage_of(const Pending& pending) {
  Lineage lineage;
  for (const Position position : pending.positions) {
    if (const at::Tensor operand = pending.operand(position); storages_.is_traced(operand)) {
      const ValueId value = storages_.read(operand);
      lineage.descends |= trace_.descent(value) != Descent::None;
      if (!lineage.batch) {
        lineage.batch = trace_.batch(value);
        lineage.sizes = operand.sizes().vec();
      }
    }
  }
  return lineage;
}

// What the operator may write or hold on to gets its data. For the rest, a passing copy will do.
Stack Recorder::real_arguments(const Pending& pending) {
  for (const Position position : pending.positions) {
    Tracked* tracked = storages_.find(pending.operand(position));
    if (builds_sparse_tensor(pending.info.name)) {
      expose(pending.operand(position), pending.info.name);
    } else if (tracked != nullptr &&
               (pending.info.writes[position.index] || pending.info.role == Role::Foreign)) {
      settle(*tracked, pending.info.name);
    } else if (!is_strided(pending.operand(position))) {
      for (const at::Tensor& part : dense_parts(pending.operand(position))) {
        if (storages_.is_pending(part)) {
          settle(storages_.track(part), pending.info.name);
        }
      }
    }
  }
  std::vector<Position> waiting;
  std::vector<ValueId> values;
  for (const Position position : pending.positions) {
    if (const at::Tensor operand = pending.operand(position); storages_.is_pending(operand)) {
      waiting.push_back(position);
      values.push_back(storages_.read(operand));
    }
  }
  Stack stack = pending.stack;
  if (!values.empty()) {
    unshare_lists(stack);
    for (size_t i = 0; at::Tensor& data : runner_.read(values, pending.info.name)) {
      set_tensor_at(stack, waiting[i++], std::move(data));
    }
  }
  return stack;
}

void Recorder::protect_target(const at::Tensor& target, bool may_resize) {
  const std::vector<at::Tensor> parts = dense_parts(target);
  if (!parts.empty() && (may_resize || !has_memory(target))) {
    remember_data(target);
  }
  for (const at::Tensor& part : parts) {
    ir::Span span = geometry_of(part).span();
    if (may_resize && span.size() == 0) {
      span.end = std::max(span.end, static_cast<int64_t>(part.storage().nbytes()));
    }
    storages_.protect(storages_.track(part), span);
  }
}

void Recorder::run_at_once(Pending& pending) {
  const OperatorInfo& info = pending.info;
  const bool draws = info.draws(pending.call());
  const bool is_whole_by_choice = random_ == Random::Torch && draws;
  const Lineage lineage = lineage_of(pending);
  Stack stack = real_arguments(pending);
  std::vector<at::Tensor> results;
  for (const Position position : pending.positions) {
    if (info.writes[position.index]) {
      protect_target(results.emplace_back(pending.operand(position)), info.role == Role::Out);
    }
  }
  if (info.name.starts_with("c10d::") || info.name.starts_with("_c10d_functional::")) {
    for (const at::Tensor& target : nested_tensors(stack)) {
      prepare_write(target, info.name);
    }
    runner_.before_collective({pending.op, stack});
  }
  runner_.with_heap(heap_bytes({pending.op, stack}, info), [&] {
    if (info.role == Role::Foreign && pending.op.schema().is_mutable()) {
      call_counting_writes(pending.op, stack);
    } else {
      pending.op.callBoxed(stack);
    }
  });

  for (const Position position : tensor_positions(stack)) {
    const at::Tensor& result = results.emplace_back(tensor_at(stack, position));
    // A foreign operator may hand back a tensor that it has had all along.
    if (has_memory(result) && info.role != Role::Foreign && storages_.find(result) == nullptr &&
        result.storage().use_count() == 1) {
      storages_.track(result).birth = Tracked::Birth::Inside;
    }
    if (has_memory(result) && !pending.op.schema().is_mutable()) {
      runner_.made_at_once(info.name, result);
    }
  }
  if (draws && lineage.descends) {
    runner_.drew_at_once(results);
  }
  // Splitting resumes from here.
  for (const at::Tensor& result : results) {
    if (lineage.descends && has_memory(result) && !storages_.is_traced(result)) {
      Tracked& tracked = storages_.track(result);
      tracked.marks.add(geometry_of(result), lineage.batch_in(result, info.is_dynamic));
      if (tracked.tensor.expired()) {
        tracked.tensor = WeakTensor(result);
      }
    }
  }
  note_history(pending, static_cast<bool>(lineage.batch), results);
  pending.stack = std::move(stack);
  if (lineage.batch && !results.empty() && !is_whole_by_choice && !info.entry->reads_mask) {
    runner_.ran_whole({info.name, frontend_.where()});
  }
}

void Recorder::settle(Tracked& tracked, const std::string& cause) {
  if (tracked.segments.empty()) {
    return;
  }
  std::vector<ValueId> values;
  std::ranges::transform(tracked.segments, std::back_inserter(values), &Segment::value);
  install(tracked, runner_.read(values, cause));
}

void Recorder::settle_all(std::span<const at::Tensor> tensors, const std::string& cause) {
  std::vector<Tracked*> pending;
  std::unordered_set<Tracked*> seen;
  std::vector<ValueId> values;
  std::ranges::for_each(tensors, [&](const at::Tensor& tensor) { settle_twins(tensor, cause); });
  for (const at::Tensor& tensor : tensors) {
    if (Tracked* tracked = storages_.find(tensor);
        tracked != nullptr && !tracked->segments.empty() && seen.insert(tracked).second) {
      pending.push_back(tracked);
      std::ranges::transform(tracked->segments, std::back_inserter(values), &Segment::value);
    }
  }
  if (values.empty()) {
    return;
  }
  std::vector<at::Tensor> data = runner_.read(values, cause);
  {
    // Data that is still held would have to be copied.
    std::vector<std::vector<Segment>> segments(pending.size());
    const auto swap = [&] {
      for (size_t i = 0; i < pending.size(); ++i) {
        segments[i].swap(pending[i]->segments);
      }
    };
    swap();
    const auto restore = c10::make_scope_exit(swap);
    runner_.release_unreachable();
  }
  for (auto next = std::make_move_iterator(data.begin()); Tracked* tracked : pending) {
    const auto first = std::exchange(next, next + std::ssize(tracked->segments));
    install(*tracked, {first, next});
  }
}

void Recorder::install(Tracked& tracked, std::vector<at::Tensor> data) {
  for (const Segment& segment : tracked.segments) {
    if (tracked.has_data) {
      storages_.protect(tracked, segment.span);
    }
    // What was split, or came from the batch, is still recorded from here on.
    if (tracked.birth != Tracked::Birth::Before && trace_.descent(segment.value) != Descent::None) {
      ir::Geometry geometry = trace_.graph().type(segment.value).geometry;
      geometry.offset = segment.span.begin / geometry.itemsize;
      tracked.marks.add(geometry, trace_.batch(segment.value));
    }
  }
  storages_.install(tracked, std::move(data));
}

void Recorder::give_data(const at::Tensor& tensor, const rules::Call& call) {
  if (Tracked* tracked = storages_.find(tensor)) {
    settle(*tracked, call.op().operator_name().name);
  }
}

void Recorder::settle_twins(const at::Tensor& tensor, const std::string& cause) {
  while (Tracked* twin = storages_.pending_twin(tensor)) {
    settle(*twin, cause);
  }
}

void Recorder::hand_out(const at::Tensor& tensor, const std::string& cause) {
  if (!has_memory(tensor)) {
    return;
  }
  settle_twins(tensor, cause);
  Tracked& tracked = storages_.track(tensor);
  settle(tracked, cause);
  tracked.is_watched = true;
  if (const auto source = tracked.source.lock()) {
    trace_.inputs().watch(*source);
  }
}

void Recorder::expose(const at::Tensor& tensor, const std::string& cause) {
  if (has_memory(tensor)) {
    hand_out(tensor, cause);
    Tracked& tracked = storages_.track(tensor);
    tracked.is_exposed = true;
    // A small tensor that is not the batch may have been taken for a weight, and its cast put off.
    constexpr int64_t kSmallTensor = int64_t{1} << 18;
    storages_.snapshot(tracked, geometry_of(tensor).span(),
                       tracked.marks.empty() && tensor.element_size() == 1 ? kSmallTensor : 0);
  }
}

void Recorder::prepare_write(const at::Tensor& tensor, const std::string& cause) {
  hand_out(tensor, cause);
  protect_target(tensor, /*may_resize=*/false);
}

void Recorder::prepare_resize(const at::Tensor& tensor) {
  if (has_memory(tensor) && tensor.storage().resizable()) {
    Tracked& tracked = storages_.track(tensor);
    settle(tracked, "resize_");
    if (!is_locked(id_of(tensor.storage()))) {  // It may have been dropped, or be another block's.
      storages_.protect_whole(tracked);
    }
  }
}

}  // namespace wholebatch::record
