#pragma once

// The collectives that end each sweep. See Note [Spread].

#include "dist/spread.h"

namespace wholebatch::dist {

/// One all-gather. Each process's first byte says whether it has given up the run.
struct Packet {
  struct Part {
    /// A total, or the result of a Gather.
    plan::SlotId slot = ir::kNone;
    int64_t offset = 0;
    /// None for a Gather.
    ir::Combiner combiner = ir::Combiner::None;
    /// Of a Gather, which of each process's rows travel, counted from its first.
    ir::Rows rows;
  };

  std::vector<Part> parts;
  /// From each process.
  int64_t bytes = 0;
};

/// The collectives of one sweep: all-reduces of `sums`, and then the packets.
struct Round {
  /// Totals, in the order in which they become complete.
  std::vector<plan::SlotId> sums;
  /// A sum of this size is reduced where it lies. Smaller ones are copied into buckets of it.
  int64_t bucket_bytes = 0;
  /// There is one at least, unless the round is empty.
  std::vector<Packet> packets;
  /// The memory that it takes during the sweep, and at its end.
  int64_t bucket_workspace = 0;
  int64_t packet_workspace = 0;
};

/// One for each sweep.
std::vector<Round> make_rounds(const plan::Program& program, const std::vector<plan::Group>& sweeps,
                               const Spread& spread);

}  // namespace wholebatch::dist
