#pragma once

// Note [Shared and private values]
// A value that owes anything to the global batch is shared: every process records it, in the same
// order, and they compute it together. The others are private, and each process computes them by
// itself. They may differ, as when a process prepares its own rows before it splits them, and so
// the ids of values differ too. Between processes, a shared value goes by its number among the
// shared.

#include <string>
#include <unordered_map>
#include <vector>

#include "record/trace.h"

namespace wholebatch::dist {

/// Hashes of the shared nodes of a trace. They are equal on processes that recorded the same step.
class Fingerprint {
 public:
  explicit Fingerprint(record::Trace& trace) : trace_(trace) {}

  /// Takes in the nodes that are new. Returns the random keys of the shared ones, which are left
  /// out of the hashes, for the caller to overwrite.
  std::vector<c10::IValue*> catch_up();

  const std::vector<uint64_t>& hashes() const { return hashes_; }
  /// The node behind one of the hashes, for the user.
  std::string describe(size_t index) const;

  int64_t number_of(ir::ValueId shared) const { return static_cast<int64_t>(names_[shared]); }
  ir::ValueId value_of(int64_t number) const { return shared_values_.at(number); }

 private:
  uint64_t hash_of(const Kernel& kernel);

  record::Trace& trace_;
  ir::NodeId next_ = 0;
  std::unordered_map<uint64_t, uint64_t> kernels_;
  /// For each value: its number if it is shared, and otherwise a hash of how it was computed.
  std::vector<uint64_t> names_;
  std::vector<ir::ValueId> shared_values_;
  std::vector<ir::NodeId> shared_nodes_;
  std::vector<uint64_t> hashes_;
};

inline bool is_shared(const record::Trace& trace, ir::ValueId id) {
  return trace.descent(id) != record::Descent::None;
}

bool is_shared_node(const record::Trace& trace, ir::NodeId id);

/// Such as "Double[9, 4]".
std::string to_string(const TensorType& type);

}  // namespace wholebatch::dist
