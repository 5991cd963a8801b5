#pragma once

// Keep, recompute or spill: what happens to a value while it waits for its next reader.

#include <optional>
#include <vector>

#include "plan/problem.h"

namespace wholebatch::plan {

/// A split slot that sweep `first` sets aside, for the sweeps after it up to `last`.
struct Stored {
  SlotId slot = kNone;
  int32_t first = 0;
  int32_t last = 0;
  bool spilled = false;

  auto operator<=>(const Stored&) const = default;
};

/// A whole slot that leaves memory after a stage, until it is read again.
struct Spilled {
  int32_t after = 0;
  SlotId slot = kNone;

  auto operator<=>(const Spilled&) const = default;
};

/// Any retention gives the right result: a split value that is not stored is recomputed, and a
/// whole value lives from the stage that makes it to the last that reads it before it is made
/// again.
struct Retention {
  /// The schedule's stages, with whole ops that run again in between.
  std::vector<Stage> stages;
  std::vector<Stored> stored;    ///< Sorted.
  std::vector<Spilled> spilled;  ///< Sorted.

  bool operator==(const Retention&) const = default;
};

/// What may be done to save memory, besides recomputing split values.
struct Moves {
  bool spills = false;
  /// Whole values are dropped and made again, as in activation checkpointing.
  bool remakes = false;
};

class Retainer {
 public:
  /// The limits' bytes are not read.
  Retainer(const Problem& problem, Moves moves, const Limits& limits);

  /// The most bytes that wait at once whatever is chosen, and if all that is of use is kept.
  int64_t least_capacity() const { return least_capacity_; }
  int64_t most_capacity() const { return most_capacity_; }
  /// What no plan takes less than. An op may write over its operand, so its results do not count.
  int64_t unavoidable_bytes() const { return unavoidable_bytes_; }
  /// The smallest value about which there is a choice. Zero if there is none.
  int64_t smallest_bytes() const { return smallest_bytes_; }

  /// The cost of running each op once.
  double least_cost() const { return least_cost_; }

  struct Choice {
    Retention retention;
    /// A lower bound on the cost of a plan with it.
    double cost = 0;
    /// How many ops run, counting each sweep's once.
    int64_t length = 0;
    int64_t peak_bytes = 0;
  };

  /// Chooses so that no more than `capacity` bytes wait in memory at once, if that can be done.
  /// Gives up as soon as the cost exceeds `cost_limit`.
  std::optional<Choice> choose(int64_t capacity, double cost_limit) const;

 private:
  class Search;

  /// What can be done with a slot.
  enum class Freedom : uint8_t {
    None,       ///< It stays in memory while it is needed.
    Spill,      ///< It can wait on disk, but cannot be made again.
    Recompute,  ///< Or be spilled, if that is allowed.
  };

  void find_reads();
  Freedom freedom_of(SlotId id) const;
  void find_last_needs();
  void add_up_the_rest();

  const Problem& problem_;
  const Program& program_;
  Moves moves_;
  /// For each op, the least that running it costs, and the first stage that does.
  std::vector<double> run_costs_;
  std::vector<int32_t> first_stage_;
  /// For each slot, the later stages that read it even if nothing is ever recomputed.
  Lists reads_;
  std::vector<Freedom> freedom_;
  /// For each slot, the last stage that reads it or anything that can be recomputed from it.
  std::vector<int32_t> last_need_;
  /// For each stage, the bytes about which there is no choice, and the time at which it starts.
  std::vector<int64_t> rest_;
  std::vector<double> clock_;
  /// For each stage, the cost of the ops that first run after it.
  std::vector<double> cost_to_come_;
  double least_cost_ = 0;
  int64_t least_capacity_ = 0;
  int64_t most_capacity_ = 0;
  int64_t unavoidable_bytes_ = 0;
  int64_t smallest_bytes_ = 0;
};

}  // namespace wholebatch::plan
