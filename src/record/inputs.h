#pragma once

// The real tensors that the graph reads. It reads them late, so each is guarded against changes
// in between: by a snapshot if the recorder sees the write, and else by an error.

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "aten/tensor_state.h"
#include "aten/tensor_type.h"
#include "ir/graph.h"

namespace wholebatch::record {

/// A real storage, while the graph reads it.
struct Source {
  struct Checksum {
    ir::Span span;
    uint64_t sum = 0;
  };

  explicit Source(c10::Storage memory) : storage(std::move(memory)) {}

  c10::Storage storage;
  std::vector<ir::ValueId> readers;
  /// The recorder has seen a write to it, which explains a change of version.
  bool was_written = false;
  /// Its pointer may be in other hands.
  bool is_watched = false;
  /// Recent checksums, so that a weight that is read again and again is summed once.
  std::vector<Checksum> checksums;
};

class Inputs {
 public:
  /// With `watches_all`, any CPU tensor may be written through a pointer.
  explicit Inputs(bool watches_all) : watches_all_(watches_all) {}

  /// `span` is the part of the source that the value shows. `tensor` gives its version counter.
  void add(ir::ValueId id, const std::shared_ptr<Source>& source, ir::Span span,
           const at::Tensor& tensor);
  /// A recent reader of this very span that `fits`, if the bytes cannot have changed since. Else
  /// kNone.
  ir::ValueId find_unchanged(const Source& source, ir::Span span,
                             c10::function_ref<bool(ir::ValueId)> fits) const;
  bool contains(ir::ValueId id) const { return inputs_.contains(id); }

  /// Where the value's data lies. Empty if it is not an input.
  ir::Span addresses(ir::ValueId id) const;

  /// The value's data. Throws if that has changed since it was recorded. `checked` lists what this
  /// evaluation has already summed.
  using Checked = std::unordered_map<const Source*, std::vector<Source::Checksum>>;
  at::Tensor fetch(ir::ValueId id, const TensorType& type, Checked& checked) const;

  /// The span widened to all of the source's readers that overlap it, or nothing if none does.
  std::optional<ir::Span> cover(const Source& source, ir::Span span) const;
  /// Makes those readers read `copy`, which holds the bytes of `covered`, from now on.
  void redirect(Source& source, ir::Span span, const at::Tensor& copy, ir::Span covered);

  /// Starts checksums on a source whose pointer is about to be handed out.
  void watch(Source& source);

  /// Lets go of the inputs that are not `needed`.
  void retain(const std::vector<bool>& needed);
  /// Gives each the id that `renumbered` has for it, and lets go of those for which it has none.
  void renumber(const std::vector<ir::ValueId>& renumbered);
  int64_t bytes() const;

 private:
  struct Input {
    std::shared_ptr<Source> source;
    ir::Span span;
    VersionWatch version;
    std::optional<uint64_t> checksum;
  };

  /// The reader, if it is still held and still reads this source.
  const Input* reader(const Source& source, ir::ValueId id) const;
  static void verify(const Input& input, std::vector<Source::Checksum>& checked);

  bool watches_all_;
  std::unordered_map<ir::ValueId, Input> inputs_;
};

}  // namespace wholebatch::record
