#include "record/storages.h"

#include <bit>

#include "aten/internals.h"
#include "record/kernels.h"

namespace wholebatch::record {
namespace {

constexpr const char* kWaitingMessage =
    "wholebatch: this tensor's data is pending until its budget block ends, and was used outside "
    "the block's thread or by pointer. Use it after the block, with wholebatch.keep.";

at::Tensor bytes_in(const c10::Storage& storage, ir::Span span) {
  const TensorType type = bytes_type(span, storage.device());
  return tensor_over(borrow_data(storage), type.geometry, type.element);
}

ir::Span addresses_of(const c10::Storage& storage) {
  const auto begin = std::bit_cast<intptr_t>(borrow_data(storage).data());
  return {begin, begin + static_cast<int64_t>(storage.nbytes())};
}

/// The span of a view with gaps, widened to whole steps of its outermost dimension where the
/// storage allows. In that span the view's rows start at multiples of their length.
ir::Span aligned_span(const ir::Geometry& view, int64_t storage_bytes) {
  const ir::Span span = view.span();
  int64_t step = view.itemsize;
  int64_t period = view.itemsize;
  for (int dim = 0; dim < view.rank(); ++dim) {
    if (view.sizes[dim] > 1 && view.strides[dim] * view.itemsize >= step) {
      step = view.strides[dim] * view.itemsize;
      period = step * view.sizes[dim];
    }
  }
  const ir::Span aligned{span.begin / step * step, span.begin / step * step + period};
  return aligned.contains(span) && aligned.end <= storage_bytes ? aligned : span;
}

}  // namespace

c10::Storage Tracked::live_storage() const {
  const bool only_read = !source.expired() && storage.use_count() == 1;
  return only_read ? c10::Storage() : storage.lock();
}

Tracked* Storages::find(const at::Tensor& tensor) {
  if (!tensor.has_storage()) {
    return nullptr;
  }
  const auto found = by_address_.find(id_of(tensor.storage()));
  return found == by_address_.end() ? nullptr : found->second;
}

Tracked& Storages::track(const at::Tensor& tensor) {
  if (Tracked* found = find(tensor)) {
    return *found;
  }
  if (tracked_.size() >= next_sweep_at_) {
    forget_dead();
  }
  Tracked& tracked = *tracked_.emplace_back(std::make_unique<Tracked>(tensor.storage()));
  by_address_.emplace(id_of(tensor.storage()), &tracked);
  return tracked;
}

void Storages::forget_dead() {
  constexpr size_t kLeastSweep = 64;
  std::erase_if(tracked_, [&](const std::unique_ptr<Tracked>& tracked) {
    return tracked->storage.expired() && by_address_.erase(tracked->storage.id()) > 0;
  });
  next_sweep_at_ = std::max(kLeastSweep, 2 * tracked_.size());
}

std::vector<Tracked*> Storages::all() {
  forget_dead();
  std::vector<Tracked*> all;
  std::ranges::transform(tracked_, std::back_inserter(all), &std::unique_ptr<Tracked>::get);
  return all;
}

std::vector<Tracked*> Storages::live() {
  std::vector<Tracked*> live = all();
  std::erase_if(live, [](const Tracked* tracked) { return !tracked->live_storage(); });
  return live;
}

bool Storages::is_pending(const at::Tensor& tensor) {
  const Tracked* tracked = find(tensor);
  return tracked != nullptr && !tracked->segments.empty();
}

bool Storages::is_traced(const at::Tensor& tensor) {
  const Tracked* tracked = find(tensor);
  return tracked != nullptr &&
         (!tracked->segments.empty() || (!tracked->marks.empty() && is_strided(tensor) &&
                                         tracked->marks.find(geometry_of(tensor))));
}

Tracked* Storages::pending_twin(const at::Tensor& tensor) {
  if (loans_.empty() || !is_strided(tensor)) {
    return nullptr;
  }
  const ir::Span addresses = addresses_of(tensor.storage());
  const auto twin = std::ranges::find_if(loans_, [&](const Loan& loan) {
    return loan.waiting.overlaps(addresses) && id_of(loan.storage) != id_of(tensor.storage());
  });
  return twin == loans_.end() ? nullptr : by_address_.at(id_of(twin->storage));
}

Storages::Loan* Storages::find_loan(const c10::Storage& storage) {
  const auto found = std::ranges::find_if(
      loans_, [&](const Loan& loan) { return id_of(loan.storage) == id_of(storage); });
  return found == loans_.end() ? nullptr : &*found;
}

void Storages::start_waiting(const c10::Storage& storage) {
  static_cast<void>(storage.mutable_data());  // Copy-on-write memory is copied now.
  if (is_lent(storage)) {
    Loan* loan = find_loan(storage);
    (loan != nullptr ? *loan : loans_.emplace_back(Loan{storage, {}})).waiting =
        addresses_of(storage);
  }
  lock(storage, kWaitingMessage);
}

ValueId Storages::find_input(const Tracked* tracked, const TensorType& type) const {
  const auto source = shares_leaves_ && tracked != nullptr ? tracked->source.lock() : nullptr;
  if (!source || tracked->is_watched || !tracked->segments.empty()) {
    return ir::kNone;
  }
  return trace_.inputs().find_unchanged(*source, type.geometry.span(), [&](ValueId id) {
    const ir::Geometry& geometry = trace_.graph().type(id).geometry;
    return trace_.descent(id) == Descent::None && geometry.sizes == type.geometry.sizes &&
           geometry.strides == type.geometry.strides && trace_.type(id).element == type.element;
  });
}

ValueId Storages::add_input(const at::Tensor& tensor, const TensorType& type, ir::Layout batch,
                            Descent descent) {
  const ValueId id = trace_.add_input(type, batch, descent);
  if (type.geometry.numel() > 0) {
    Tracked& tracked = track(tensor);
    std::shared_ptr<Source> source = tracked.source.lock();
    if (!source) {
      tracked.source = source = std::make_shared<Source>(tensor.storage());
    }
    source->is_watched = tracked.is_watched;
    // A view that was given other `data` still shares the version of its old base.
    const bool is_rebound = tensor.is_view() && id_of(storage_of(at::Tensor(tensor._base()))) !=
                                                    id_of(tensor.storage());
    source->was_written |= !tracked.segments.empty() || is_rebound;
    trace_.inputs().add(id, source, type.geometry.span(), tensor);
    if (tracked.is_exposed) {
      snapshot(tracked, type.geometry.span());
    }
  }
  return id;
}

TensorType Storages::relative(TensorType type, const Segment& segment) {
  TORCH_CHECK(segment.span.begin % type.geometry.itemsize == 0,
              "wholebatch: views of different dtypes overlap at an odd offset. Clone one of them.");
  type.geometry.offset -= segment.span.begin / type.geometry.itemsize;
  return type;
}

void Storages::scatter(Segment& segment, const TensorType& type, ValueId value) {
  const KernelPtr kernel = scatter_kernel(trace_.type(segment.value), relative(type, segment));
  segment.value = trace_.add(*kernel, {{segment.value, value}});
}

// See Note [Segments]. Where no one segment holds the span, a new one starts as the storage's real
// bytes and takes over the segments that it touches.
Segment& Storages::covering_segment(Tracked& tracked, const at::Tensor& tensor, ir::Span span) {
  auto& segments = tracked.segments;
  const auto covers = [&](const Segment& segment) { return segment.span.contains(span); };
  if (const auto found = std::ranges::find_if(segments, covers); found != segments.end()) {
    return *found;
  }
  TORCH_CHECK(tracked.has_data, "wholebatch: a view reaches outside its storage");
  const ir::Span wanted =
      aligned_span(geometry_of(tensor), static_cast<int64_t>(tensor.storage().nbytes()));
  Segment merged{wanted};
  const auto touches = [&](const Segment& segment) { return segment.span.overlaps(wanted); };
  for (const Segment& segment : segments) {
    merged.span = touches(segment) ? ir::hull(merged.span, segment.span) : merged.span;
  }
  const TensorType bytes = bytes_type(merged.span, tensor.device());
  const auto batch = tracked.marks.find(bytes.geometry);
  merged.value =
      add_input(tensor, bytes, batch.value_or(ir::Layout{}), batch ? Descent::Data : Descent::None);
  for (const Segment& segment : segments) {
    if (touches(segment)) {
      TensorType type = trace_.type(segment.value);
      type.geometry.offset = segment.span.begin / type.geometry.itemsize;
      scatter(merged, type, segment.value);
    }
  }
  std::erase_if(segments, touches);
  return segments.emplace_back(merged);
}

ValueId Storages::read(const at::Tensor& tensor) {
  const TensorType type = type_of(tensor);
  const ir::Span span = type.geometry.span();
  Tracked* tracked = find(tensor);
  const auto overlaps = [&](const Segment& segment) { return segment.span.overlaps(span); };
  if (tracked == nullptr || span.size() == 0 || std::ranges::none_of(tracked->segments, overlaps)) {
    TORCH_CHECK(span.size() == 0 || (span.end <= static_cast<int64_t>(tensor.storage().nbytes()) &&
                                     (tracked == nullptr || tracked->has_data)),
                "wholebatch: a view reaches outside its storage");
    const auto batch = tracked != nullptr ? tracked->marks.find(type.geometry) : std::nullopt;
    if (const ValueId id = batch ? ir::kNone : find_input(tracked, type); id != ir::kNone) {
      return id;
    }
    return add_input(tensor, type, span.size() > 0 ? batch.value_or(ir::Layout{}) : ir::Layout{},
                     batch ? Descent::Data : Descent::None);
  }
  const Segment& segment = covering_segment(*tracked, tensor, span);
  const TensorType base = trace_.type(segment.value);
  const TensorType view = relative(type, segment);
  if (view.geometry.offset == 0 && view.element == base.element &&
      view.geometry.same_arrangement(base.geometry)) {
    return segment.value;
  }
  const ValueId id = trace_.add(*view_kernel(base, view), {{segment.value}});
  if (const NodeId node = trace_.graph().value(id).node; trace_.choice(node).lacks_rule) {
    const auto& views = tracked->lossy_views;
    const auto same =
        std::ranges::find(views, type.geometry, &std::pair<ir::Geometry, Site>::first);
    if (same != views.end()) {
      trace_.set_site(node, same->second);
    }
  }
  return id;
}

void Storages::write(const at::Tensor& tensor, ValueId value) {
  const TensorType type = type_of(tensor);
  const ir::Span span = type.geometry.span();
  Tracked& tracked = track(tensor);
  if (span.size() == 0) {
    protect(tracked, span);  // Its version moves all the same.
    return;
  }
  const bool was_waiting = !tracked.segments.empty();
  const auto inside = [&](const Segment& segment) { return span.contains(segment.span); };
  const auto straddles = [&](const Segment& segment) {
    return segment.span.overlaps(span) && !inside(segment);
  };
  if (type.geometry.is_dense() && type.element == type.element.resolved() &&
      std::ranges::none_of(tracked.segments, straddles)) {
    std::erase_if(tracked.segments, inside);
    tracked.segments.push_back({span, value});
  } else {
    scatter(covering_segment(tracked, tensor, span), type, value);
  }
  if (const auto source = tracked.source.lock()) {
    source->was_written = true;
  }
  if (!was_waiting) {
    start_waiting(tensor.storage());
  }
  if (tracked.tensor.expired()) {
    tracked.tensor = WeakTensor(tensor.is_view() ? at::Tensor(tensor._base()) : tensor);
  }
}

at::Tensor Storages::make_placeholder(ValueId value) {
  const TensorType type = trace_.type(value);
  if (type.geometry.numel() == 0) {
    return allocate(type.geometry, type.element);
  }
  at::Tensor tensor = tensor_over(storage_without_data(type.geometry.bytes(), type.element.device),
                                  type.geometry, type.element);
  lock(tensor.storage(), kWaitingMessage);
  Tracked& tracked = track(tensor);
  tracked.birth = Tracked::Birth::Inside;
  tracked.has_data = false;
  tracked.tensor = WeakTensor(tensor);
  tracked.segments.push_back({type.geometry.span(), value});
  return tensor;
}

bool Storages::mark_pending(const at::Tensor& tensor, ir::Layout batch) {
  const TensorType type = type_of(tensor);
  if (!batch || trace_.batch(read(tensor)) == batch) {
    return true;
  }
  Segment& segment = covering_segment(track(tensor), tensor, type.geometry.span());
  const KernelPtr view = view_kernel(trace_.type(segment.value), relative(type, segment));
  const ir::Layout in_base = view->rule.operand_layout(0, view->rule.cut_for_result(0, batch));
  if (in_base) {
    segment.value = trace_.add_copy(segment.value, in_base);
  }
  return static_cast<bool>(in_base);
}

void Storages::protect(Tracked& tracked, ir::Span span) {
  const std::shared_ptr<Source> source = tracked.source.lock();
  const auto read = source ? trace_.inputs().cover(*source, span) : std::nullopt;
  const bool must_restore = tracked.birth == Tracked::Birth::Before &&
                            std::ranges::none_of(tracked.backups, [&](const auto& backup) {
                              return backup.span.contains(span);
                            });
  if (source) {
    source->was_written = true;
    source->checksums.clear();
  }
  if (span.size() == 0 || (!read && !must_restore)) {
    return;
  }
  const KernelScope scope;
  const ir::Span covered = read.value_or(span);
  const at::Tensor copy = bytes_in(tracked.storage.lock(), covered).clone();
  if (must_restore) {
    tracked.backups.push_back({covered, copy});
  }
  if (read) {
    trace_.inputs().redirect(*source, span, copy, covered);
  }
}

void Storages::snapshot(const Tracked& tracked, ir::Span span, int64_t host_bytes) {
  const std::shared_ptr<Source> source = tracked.source.lock();
  if (!source ||
      (!ir::is_accelerator(device_code(source->storage.device())) && span.size() >= host_bytes)) {
    return;
  }
  if (const std::optional<ir::Span> read = trace_.inputs().cover(*source, span)) {
    const KernelScope scope;
    trace_.inputs().redirect(*source, span, bytes_in(source->storage, *read).clone(), *read);
  }
}

void Storages::protect_whole(Tracked& tracked) {
  const c10::Storage storage = tracked.storage.lock();
  const ir::Span span{0, static_cast<int64_t>(storage.nbytes())};
  protect(tracked, span);
  auto& backups = tracked.backups;
  if (tracked.birth != Tracked::Birth::Before ||
      std::ranges::any_of(backups, &Tracked::Backup::is_whole)) {
    return;
  }
  if (backups.empty() || backups.back().span != span) {
    const KernelScope scope;
    backups.push_back({span, bytes_in(storage, span).clone()});
  }
  backups.back().is_whole = true;
}

void Storages::install(Tracked& tracked, std::vector<at::Tensor> data) {
  const c10::Storage storage = tracked.storage.lock();
  const KernelScope scope;
  for (size_t i = 0; i < data.size(); ++i) {
    const Segment& segment = tracked.segments[i];
    TensorType type = trace_.type(segment.value);
    if (!data[i].defined()) {
      continue;  // It has been delivered.
    }
    if (tracked.has_data) {
      type.geometry.offset = segment.span.begin / type.geometry.itemsize;
      tensor_over(borrow_data(storage), type.geometry, type.element).copy_(data[i]);
    } else {
      const bool adopts = is_sole_owner(data[i]) && conforms(data[i], type.geometry, type.element);
      const at::Tensor own =
          adopts ? data[i] : allocate(type.geometry, type.element).copy_(data[i]);
      move_data(own.storage(), storage);
    }
  }
  tracked.has_data = true;
  tracked.segments.clear();
  unlock(storage);
  if (Loan* loan = find_loan(storage)) {
    loan->waiting = {};
  }
}

void Storages::drop(Tracked& tracked, const std::string& message) {
  const c10::Storage storage = tracked.storage.lock();
  if (storage && !tracked.segments.empty()) {
    lock(storage, message);
  }
  tracked.segments.clear();
}

void Storages::roll_back(Tracked& tracked, const std::string& message) {
  const c10::Storage storage = tracked.storage.lock();
  if (!storage || !tracked.has_data) {
    drop(tracked, message);
    return;
  }
  if (!std::exchange(tracked.segments, {}).empty()) {
    unlock(storage);
  }
  const KernelScope scope;
  for (; !tracked.backups.empty(); tracked.backups.pop_back()) {
    const Tracked::Backup& backup = tracked.backups.back();
    if (backup.is_whole) {
      move_data(backup.bytes.storage(), storage);
      storage.set_nbytes(backup.span.size());
    } else if (backup.span.end <= static_cast<int64_t>(storage.nbytes())) {
      bytes_in(storage, backup.span).copy_(backup.bytes);
    }
  }
}

}  // namespace wholebatch::record
