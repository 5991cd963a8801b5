#pragma once

// The memory that one op takes while it runs. This mirrors what the executor does.

#include <span>

#include "plan/program.h"

namespace wholebatch::plan {

/// Bytes as a function of the micro-batch size.
struct Footprint {
  double fixed = 0;
  double per_row = 0;

  double at(int64_t rows) const { return fixed + per_row * static_cast<double>(rows); }
  Footprint& operator+=(Footprint other);
  Footprint& operator-=(Footprint other);
};

/// `bytes` is the size for the full batch.
Footprint footprint(int64_t bytes, Layout layout);
inline Footprint footprint(const Slot& slot) { return footprint(slot.bytes, slot.own_layout()); }

/// What an op takes on top of its inputs: results, sliced copies and kernel workspace.
/// `reusable` are its inputs that die with it and that own their memory.
Footprint working_set(const Program& program, OpId id, std::span<const SlotId> reusable);

}  // namespace wholebatch::plan
