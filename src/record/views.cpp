// Calls that decide which memory a tensor shows: views, changes of metadata and `out=` arguments.

#include "aten/internals.h"
#include "record/recorder.h"

namespace wholebatch::record {
namespace {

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
void call_set(const rules::Call& call, Stack& stack) {
  const at::Tensor self = call.tensor("self");
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): self is about to get another
  const c10::Storage before = self.storage();
  c10::Storage after = storage_without_data(0, before.device());
  if (call.has("source")) {
    const c10::IValue& source = call["source"];
    after = source.isTensor() ? source.toTensor().storage() : source.toStorage();
  }
  if (after.device() == before.device()) {
    set_storage(self, std::move(after));
  }
  try {
    call.op().callBoxed(stack);
  } catch (...) {
    set_storage(self, before);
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

}  // namespace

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
  const ir::Layout batch = trace_.batch(segment.value);
  for (const Position position :
       batch ? tensor_positions(pending.stack) : std::vector<Position>()) {
    const at::Tensor result = tensor_at(pending.stack, position);
    if (result.is_alias_of(base) && result.numel() > 0) {
      ir::Geometry view = geometry_of(result);
      ir::Geometry within = view;
      within.offset -= segment.span.begin / view.itemsize;
      if (within.offset >= 0 && !ir::view_rule(trace_.graph().type(segment.value).geometry, within)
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
    call_set(pending.call(), pending.stack);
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

}  // namespace wholebatch::record
