#pragma once

// A batch whose rows lie on several processes.
//
// Note [Spread]
// All processes have the same program, with the sizes of the global batch, and the same schedule.
// Each sweeps only its own rows, and plans that for its own budget. Whole values are replicas. So
// that they stay so, a sweep ends in a round of collectives, which combines the totals that it has
// completed and fills in the other processes' rows of what it has gathered. The rounds follow from
// the schedule and from who has which rows, so no choice of a plan can change them.

#include <map>
#include <vector>

#include "plan/program.h"

namespace wholebatch::plan {

/// The rows of a batch that one process has.
struct Share {
  int64_t begin = 0;
  int64_t count = 0;

  int64_t end() const { return begin + count; }
};

/// Who has which rows. A default spread is that of a step with no other processes.
struct Spread {
  int rank = 0;
  int size = 0;
  /// By a batch's rows: where each process's begin, and then where the last one's end. Any other
  /// batch starts from whole values, which all have, and is shared evenly.
  std::map<int64_t, std::vector<int64_t>> bounds;

  explicit operator bool() const { return size > 0; }
  Share share(int64_t rows, int of_rank) const;
  Share own(int64_t rows) const { return *this ? share(rows, rank) : Share{0, rows}; }
};

/// One all-gather. Each process's first byte says whether it has given up the run.
struct Packet {
  struct Part {
    /// A total, or the result of a Gather.
    SlotId slot = kNone;
    int64_t offset = 0;
    /// None for a Gather.
    Combiner combiner = Combiner::None;
    /// Of a Gather, which of each process's rows travel, counted from its first.
    Share rows;
  };

  std::vector<Part> parts;
  /// From each process.
  int64_t bytes = 0;
};

/// The collectives of one sweep: all-reduces of `sums`, and then the packets.
struct Round {
  /// Totals, in the order in which they become complete.
  std::vector<SlotId> sums;
  /// A sum of this size is reduced where it lies. Smaller ones are copied into buckets of it.
  int64_t bucket_bytes = 0;
  /// There is one at least, unless the round is empty.
  std::vector<Packet> packets;
  /// The memory that it takes during the sweep, and at its end.
  int64_t bucket_workspace = 0;
  int64_t packet_workspace = 0;
};

}  // namespace wholebatch::plan
