#pragma once

#include <deque>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "aten/kernel.h"
#include "passes/extract.h"
#include "passes/pipeline.h"
#include "record/inputs.h"
#include "wholebatch/frontend.h"

namespace wholebatch::record {

using ir::NodeId;
using ir::ValueId;

/// The most nodes that a block may have waiting at once.
inline constexpr int32_t kMostNodes = 1 << 25;

/// What a value owes to the tensors that were split.
enum class Descent : uint8_t {
  None,
  Shape,  ///< Only its shape, dtype or device, as with `x.new_ones(3)`.
  Data,
};

/// An operator call as the user would know it.
struct Site {
  std::string name;
  std::string where;
};

/// The graph, with what is needed beside it to run it through ATen and to explain it.
class Trace {
 public:
  explicit Trace(Frontend& frontend) : frontend_(frontend), inputs_(!frontend.sees_pointers()) {}
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() = default;

  const ir::Graph& graph() const { return graph_; }
  Inputs& inputs() { return inputs_; }

  /// Returns the first result.
  ValueId add(const Kernel& kernel, std::span<const ValueId> operands,
              std::span<const c10::IValue> scalars = {});
  ValueId add_input(const TensorType& type, ir::Layout batch, Descent descent);
  /// A dense copy of a value, which then has the batch at `batch` if that is given.
  ValueId add_copy(ValueId id, ir::Layout batch = {});
  /// Cuts the graph at a value whose data exists, or joins it again.
  void set_known(ValueId id, bool known, bool spilled = false);

  TensorType type(ValueId id) const;
  Descent descent(ValueId id) const { return descents_[id]; }
  /// Whether the value comes from the batch's data. In a step that has split nothing, any may.
  bool is_work(ValueId id) const { return descents_[id] == Descent::Data || !has_data_; }
  std::span<const c10::IValue> scalars(NodeId id) const;
  /// The key of a node that draws: one with a window. It is its first scalar.
  c10::IValue& key(NodeId id) { return scalars_[notes_[id].first_scalar]; }

  /// Whether any value has a batch of several rows.
  bool has_batch() const { return !graph_.marks().empty() || had_batch_; }
  /// Where a value has the batch, and how a node would take it. Passes work this out anew.
  ir::Layout batch(ValueId id) const { return tracker_.track(id).mark[0]; }
  const passes::Choice& choice(NodeId id) const { return tracker_.choice(id); }

  /// A view has no line, unless it lacks a rule.
  Site site(NodeId id) const;
  void set_site(NodeId id, const Site& site);
  /// Attributes new nodes to this operator, as parts of it. Returns the one that it replaces.
  const std::string* attribute_to(const std::string* name) {
    return std::exchange(operator_, name);
  }
  bool was_evaluated(NodeId id) const { return notes_[id].was_evaluated; }
  void set_evaluated(NodeId id) { notes_[id].was_evaluated = true; }

  /// Nodes with no result, which must run all the same. In order.
  std::vector<NodeId>& effects() { return effects_; }

  /// What these need, as a graph for the planner.
  passes::Extract extract(std::span<const ValueId> roots, std::span<const NodeId> effects) const;
  /// For planning such a graph. It must outlive the result.
  passes::Dialect dialect(const passes::Extract& step) const;
  /// Drops all nodes that neither these nor the effects need. Returns the new id of each value.
  std::vector<ValueId> compact(std::span<const ValueId> roots);

  /// An estimate of the host memory that recording, planning and running the graph take.
  int64_t bytes() const;

 private:
  struct Note {
    /// Both are in `texts_`. Without a name, the signature's serves.
    int32_t name = ir::kNone;
    int32_t where = ir::kNone;
    int32_t first_scalar = 0;
    bool was_evaluated = false;
  };

  NodeId add_node(const Kernel& kernel, std::span<const ValueId> operands,
                  std::span<const c10::IValue> scalars);
  int32_t intern(const std::string& text);

  Frontend& frontend_;
  const std::string* operator_ = nullptr;
  ir::Graph graph_;
  passes::Tracker tracker_{graph_, graph_.marks()};
  Inputs inputs_;
  std::vector<Descent> descents_;
  std::deque<Note> notes_;
  std::vector<c10::IValue> scalars_;
  std::vector<NodeId> effects_;
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, int32_t> text_ids_;
  bool has_data_ = false;
  bool had_batch_ = false;
};

}  // namespace wholebatch::record
