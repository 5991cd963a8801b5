#include "record/inputs.h"

#include <bit>
#include <ranges>

#include "aten/checksum.h"
#include "aten/storage.h"

namespace wholebatch::record {
namespace {

uint64_t checksum_of(const Source& source, ir::Span span, std::vector<Source::Checksum>& known) {
  if (const auto found = std::ranges::find(known, span, &Source::Checksum::span);
      found != known.end()) {
    return found->sum;
  }
  const char* data = static_cast<const char*>(borrow_data(source.storage).data());
  return known.emplace_back(span, checksum(std::string_view(data + span.begin, span.size()))).sum;
}

/// PyTorch marks memory that it shares with NumPy, a file or another process as not resizable.
bool can_change_unseen(const c10::Storage& storage) {
  return storage.device().is_cpu() && !storage.resizable();
}

}  // namespace

void Inputs::add(ir::ValueId id, const std::shared_ptr<Source>& source, ir::Span span,
                 const at::Tensor& tensor) {
  Input input{source, span, VersionWatch(tensor)};
  // A pinned batch is on its way to an accelerator, and a pass over it would hold that up.
  const bool is_suspect = tensor.is_cpu() && (watches_all_ || can_change_unseen(source->storage));
  if ((source->is_watched && tensor.is_cpu()) || (is_suspect && !is_pinned(source->storage))) {
    // A known sum would hide a change that is taken back later, so only large spans rely on one.
    constexpr int64_t kCheapBytes = int64_t{1} << 16;
    std::vector<Source::Checksum> none;
    input.checksum =
        checksum_of(*source, span, span.size() > kCheapBytes ? source->checksums : none);
  }
  source->readers.push_back(id);
  inputs_.emplace(id, std::move(input));
}

// A write that the recorder sees takes the readers off their source. One with a checksum guards
// against other writes, and must speak for its own moment.
ir::ValueId Inputs::find_unchanged(const Source& source, ir::Span span,
                                   c10::function_ref<bool(ir::ValueId)> fits) const {
  constexpr int kRecent = 4;
  if (source.was_written) {
    return ir::kNone;
  }
  for (const ir::ValueId id : source.readers | std::views::reverse | std::views::take(kRecent)) {
    const Input* input = reader(source, id);
    if (input != nullptr && input->span == span && !input->checksum &&
        !input->version.has_changed() && fits(id)) {
      return id;
    }
  }
  return ir::kNone;
}

void Inputs::verify(const Input& input, std::vector<Source::Checksum>& checked) {
  const Source& source = *input.source;
  if (input.span.end > static_cast<int64_t>(source.storage.nbytes()) ||
      (!source.was_written && input.version.has_changed()) ||
      (input.checksum && *input.checksum != checksum_of(source, input.span, checked))) {
    throw std::runtime_error(
        "wholebatch: an input was overwritten before it was used. A block reads its inputs when it "
        "ends, and this one was changed after an operator took it, through NumPy, a pointer or "
        "another thread. Give each batch its own memory, as in torch.from_numpy(buffer).clone(), "
        "before wholebatch.split.");
  }
}

ir::Span Inputs::addresses(ir::ValueId id) const {
  const auto found = inputs_.find(id);
  if (found == inputs_.end()) {
    return {};
  }
  const Input& input = found->second;
  const auto begin = std::bit_cast<intptr_t>(borrow_data(input.source->storage).data());
  return {begin + input.span.begin, begin + input.span.end};
}

at::Tensor Inputs::fetch(ir::ValueId id, const TensorType& type, Checked& checked) const {
  const Input& input = inputs_.at(id);
  verify(input, checked[input.source.get()]);
  input.source->checksums.clear();  // The next reader may follow a refill that is now harmless.
  TORCH_CHECK(input.span.begin % type.geometry.itemsize == 0,
              "wholebatch: views of different dtypes overlap at an odd offset. Clone one of them.");
  ir::Geometry geometry = type.geometry;
  geometry.offset = input.span.begin / geometry.itemsize;
  return tensor_over(borrow_data(input.source->storage), geometry, type.element);
}

const Inputs::Input* Inputs::reader(const Source& source, ir::ValueId id) const {
  const auto found = inputs_.find(id);
  return found != inputs_.end() && found->second.source.get() == &source ? &found->second : nullptr;
}

std::optional<ir::Span> Inputs::cover(const Source& source, ir::Span span) const {
  std::optional<ir::Span> covered;
  for (const ir::ValueId id : source.readers) {
    if (const Input* input = reader(source, id); input != nullptr && input->span.overlaps(span)) {
      covered = ir::hull(covered.value_or(span), input->span);
    }
  }
  return covered;
}

void Inputs::redirect(Source& source, ir::Span span, const at::Tensor& copy, ir::Span covered) {
  const auto snapshot = std::make_shared<Source>(copy.storage());
  std::erase_if(source.readers, [&](ir::ValueId id) {
    const Input* input = reader(source, id);
    if (input != nullptr && !input->span.overlaps(span)) {
      return false;
    }
    if (input != nullptr) {
      // A checksum moves along, and so still tells of a change from before the snapshot.
      inputs_[id] = {.source = snapshot,
                     .span = {input->span.begin - covered.begin, input->span.end - covered.begin},
                     .checksum = input->checksum};
    }
    return true;
  });
  source.checksums.clear();
}

void Inputs::watch(Source& source) {
  for (const ir::ValueId id : source.readers) {
    const Input* input = reader(source, id);
    if (input != nullptr && !input->checksum && source.storage.device().is_cpu()) {
      inputs_[id].checksum = checksum_of(source, input->span, source.checksums);
    }
  }
  source.checksums.clear();
}

void Inputs::retain(const std::vector<bool>& needed) {
  std::erase_if(inputs_, [&](const auto& entry) { return !needed[entry.first]; });
}

void Inputs::renumber(const std::vector<ir::ValueId>& renumbered) {
  auto old = std::exchange(inputs_, {});
  for (const auto& [id, input] : old) {
    input.source->readers.clear();
  }
  for (auto& [id, input] : old) {
    if (renumbered[id] != ir::kNone) {
      input.source->readers.push_back(renumbered[id]);
      inputs_.emplace(renumbered[id], std::move(input));
    }
  }
}

int64_t Inputs::bytes() const {
  return static_cast<int64_t>(inputs_.size() * (sizeof(Input) + 4 * sizeof(void*)));
}

}  // namespace wholebatch::record
