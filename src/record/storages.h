#pragma once

// From mutable tensors to the graph's immutable values.
//
// Note [Segments]
// A tensor is known by its storage and its geometry, never by its identity, since autograd and
// `.data` make shallow copies with no operator. The pending contents of a storage are segments:
// disjoint dense stretches, each with the value that it holds now. A placeholder's storage is one
// segment. A real storage has one wherever a write waits. Reading a tensor is a view of a segment,
// and writing one gives the segment a new value. So view operators need no recording at all, and
// every alias sees every write.
//
// Note [Lent memory]
// The memory under `torch.from_numpy` outlives its storage, and can lie under several storages at
// once. So a storage with a pending write to such memory is held to the end of the block, and
// the write is made before any other storage shows the same bytes.

#include <memory>
#include <unordered_map>
#include <vector>

#include "aten/storage.h"
#include "aten/tensor_state.h"
#include "record/marks.h"
#include "record/trace.h"

namespace wholebatch::record {

struct Segment {
  ir::Span span;
  ValueId value = ir::kNone;
};

/// What a block knows about one storage.
struct Tracked {
  enum class Birth : uint8_t {
    Before,  ///< Its writes must all be applied at exit, or all undone.
    Inside,  ///< Made in the block, so it has nothing to restore and may be dropped.
  };

  struct Backup {
    ir::Span span;
    at::Tensor bytes;
    /// It is all of a storage that was then resized, and so gives the size back too.
    bool is_whole = false;
  };

  explicit Tracked(const c10::Storage& memory) : storage(memory) {}

  /// Null once only the graph holds it.
  c10::Storage live_storage() const;

  WeakStorage storage;
  Birth birth = Birth::Before;
  bool has_data = true;
  /// Code outside the recorder has reached its memory, so what the graph reads is checksummed.
  bool is_watched = false;
  /// Its pointer was handed out, or it is part of a sparse tensor, so writes to it cannot wait.
  bool is_exposed = false;
  /// Its autograd history passes through split operators.
  bool differentiates_batch = false;
  /// The tensor that it was made for, or first written through.
  WeakTensor tensor;
  std::vector<Segment> segments;
  Marks marks;
  std::weak_ptr<Source> source;
  std::vector<Backup> backups;
  /// The view operators that lost the batch, to name them in the report.
  std::vector<std::pair<ir::Geometry, Site>> lossy_views;
};

class Storages {
 public:
  /// With `shares_leaves`, a tensor that is read again unchanged is the same value.
  Storages(Trace& trace, bool shares_leaves) : trace_(trace), shares_leaves_(shares_leaves) {}

  Tracked* find(const at::Tensor& tensor);
  Tracked& track(const at::Tensor& tensor);
  /// The storages that are still in use, in the order in which the block met them.
  std::vector<Tracked*> live();
  /// With those that only the graph holds.
  std::vector<Tracked*> all();
  size_t size() const { return tracked_.size(); }

  /// Whether its data has yet to be computed.
  bool is_pending(const at::Tensor& tensor);
  /// Whether operators on it are recorded: it is pending, or it was split.
  bool is_traced(const at::Tensor& tensor);
  /// Another storage with a pending write to the tensor's memory. See Note [Lent memory].
  Tracked* pending_twin(const at::Tensor& tensor);

  ValueId read(const at::Tensor& tensor);
  /// `value` has the type of a dense copy of `tensor`.
  void write(const at::Tensor& tensor, ValueId value);
  at::Tensor make_placeholder(ValueId value);
  /// Declares the batch of a pending tensor. False if its segment cannot express that.
  bool mark_pending(const at::Tensor& tensor, ir::Layout batch);

  /// Call before memory is changed at once. Copies what the graph reads or a failure must restore.
  void protect(Tracked& tracked, ir::Span span);
  /// Has the graph read a copy of this stretch of an accelerator's memory, whose pointer is in
  /// other hands. On the host a checksum does, which here would be a wait, so there it is copied
  /// only if it is smaller than `host_bytes`.
  void snapshot(const Tracked& tracked, ir::Span span, int64_t host_bytes = 0);
  /// As `protect`, before a storage gets other memory.
  void protect_whole(Tracked& tracked);
  /// Gives a storage the data of its segments, one tensor each, and ends its wait.
  void install(Tracked& tracked, std::vector<at::Tensor> data);
  /// Ends a storage's wait without its pending data. Using it then throws `message`.
  static void drop(Tracked& tracked, const std::string& message);
  /// Forgets the pending writes and undoes the others. A storage with no data is dropped.
  static void roll_back(Tracked& tracked, const std::string& message);

 private:
  struct Loan {
    c10::Storage storage;
    /// Its addresses, while a write to it is pending.
    ir::Span waiting;
  };

  Loan* find_loan(const c10::Storage& storage);
  void start_waiting(const c10::Storage& storage);
  /// A leaf without the batch that shows this tensor as it is now, or kNone.
  ValueId find_input(const Tracked* tracked, const TensorType& type) const;
  ValueId add_input(const at::Tensor& tensor, const TensorType& type, ir::Layout batch,
                    Descent descent);
  Segment& covering_segment(Tracked& tracked, const at::Tensor& tensor, ir::Span span);
  /// `type` as seen from the start of the segment.
  static TensorType relative(TensorType type, const Segment& segment);
  void scatter(Segment& segment, const TensorType& type, ValueId value);
  void forget_dead();

  Trace& trace_;
  bool shares_leaves_;
  std::vector<std::unique_ptr<Tracked>> tracked_;
  /// A weak reference keeps an address from being used again, so addresses are safe keys.
  std::unordered_map<StorageId, Tracked*> by_address_;
  std::vector<Loan> loans_;
  size_t next_sweep_at_ = 0;
};

}  // namespace wholebatch::record
