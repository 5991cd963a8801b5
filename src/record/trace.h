#pragma once

#include <deque>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "aten/kernel.h"
#include "ir/graph.h"
#include "record/inputs.h"
#include "wholebatch/frontend.h"

namespace wholebatch::record {

using ir::NodeId;
using ir::ValueId;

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

  ir::Graph& graph() { return graph_; }
  const ir::Graph& graph() const { return graph_; }
  Inputs& inputs() { return inputs_; }

  /// Returns the first result.
  ValueId add(const Kernel& kernel, std::span<const ValueId> operands,
              std::span<const c10::IValue> scalars = {});
  ValueId add_input(const TensorType& type, ir::Layout batch, Descent descent);
  /// A dense copy of a value, which then has the batch at `batch` if that is given.
  ValueId add_copy(ValueId id, ir::Layout batch = {});

  TensorType type(ValueId id) const;
  Descent descent(ValueId id) const { return descents_[id]; }
  std::span<const c10::IValue> scalars(NodeId id) const;
  /// The key of a node that draws: one with a window. It is its first scalar.
  c10::IValue& key(NodeId id) { return scalars_[first_scalars_[id]]; }

  /// Known for barriers, and for operators that lack a rule.
  Site site(NodeId id) const;
  void set_site(NodeId id, const Site& site);
  /// Attributes new nodes to this operator, as parts of it. Returns the one that it replaces.
  const std::string* attribute_to(const std::string* name) {
    return std::exchange(operator_, name);
  }

  /// Nodes with no result, which must run all the same.
  std::vector<NodeId>& effects() { return effects_; }

  int64_t bytes() const;

 private:
  Frontend& frontend_;
  const std::string* operator_ = nullptr;
  ir::Graph graph_;
  Inputs inputs_;
  std::vector<Descent> descents_;
  std::vector<c10::IValue> scalars_;
  std::vector<int32_t> first_scalars_;
  std::vector<NodeId> effects_;
  std::unordered_set<std::string> texts_;
  std::unordered_map<NodeId, std::array<const std::string*, 2>> sites_;
};

}  // namespace wholebatch::record
