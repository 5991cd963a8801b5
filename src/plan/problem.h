#pragma once

// What a plan must respect, and all that the search for one knows before it chooses anything.

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "plan/schedule.h"

namespace wholebatch::plan {

/// What the planner must know of other processes that have rows of the batch. See Note [Spread].
class Sharing {
 public:
  /// The memory that a sweep's collectives take while it runs, and at its end.
  struct Workspace {
    int64_t during = 0;
    int64_t at_end = 0;
  };

  Sharing() = default;
  Sharing(const Sharing&) = default;
  Sharing& operator=(const Sharing&) = default;
  virtual ~Sharing() = default;

  /// This process's part of an axis of so many rows.
  virtual Rows own(int64_t rows) const = 0;
  /// One for each sweep.
  virtual std::vector<Workspace> workspace(const Program& program,
                                           const std::vector<Group>& sweeps) const = 0;
  /// Words that tell it from any other.
  virtual std::vector<int64_t> key() const = 0;
};

/// By the rows of an axis.
using MicroBatches = std::map<int64_t, int64_t>;

/// How a candidate holds copies of weights, and accumulators. See Note [Candidates].
struct Form {
  bool has_locals = false;
  /// That of `divide_sweeps`.
  int parts = 1;

  bool operator==(const Form&) const = default;
};

/// From the fastest to the smallest. The first is the plain one, and the others are lean.
inline constexpr std::array<Form, 4> kForms{{{}, {true, 1}, {true, 6}, {true, 48}}};

struct Limits {
  int64_t bytes = 0;
  /// For the user's batch.
  int64_t micro_batch = INT64_MAX;
  bool may_spill = false;
  int device = 0;
  /// Null if this process has all rows.
  const Sharing* sharing = nullptr;
  /// If set, the bits must not depend on the budget: only the user's batch is cut, and into these
  /// sizes where it has one.
  std::optional<MicroBatches> fixed;
  /// The most rows that the user has split, or zero. Lookups can make longer axes of them.
  int64_t split_rows = 0;
  /// If not, each op runs whole and once, or there is no plan.
  bool may_cut = true;
  std::vector<Delivery> deliveries;
  /// With `sharing`, the one that all processes use, since it decides their sweeps.
  Form form;

  bool is_longer_than_batch(int64_t rows) const { return 0 < split_rows && split_rows < rows; }
  /// What `micro_batch` allows of an axis that comes from the batch. A longer one is cut into no
  /// more pieces than the batch is.
  int64_t most_at_once(int64_t rows) const;
};

struct Problem {
  /// `parts` is that of `divide_sweeps`.
  Problem(Program of, const Sharing* sharing, int parts = 1);

  /// The memory of a split slot's rows in this process, or of a whole slot.
  int64_t own_bytes(SlotId id) const;
  Rows own(int64_t rows) const { return sharing != nullptr ? sharing->own(rows) : Rows{0, rows}; }

  std::shared_ptr<const Program> program;
  std::vector<OpCost> costs;
  std::shared_ptr<const Schedule> schedule;
  const Sharing* sharing;
  /// For each sweep.
  std::vector<Sharing::Workspace> workspace;
  /// Of running each op once, on all rows: the work alone, and with the calls.
  double plain_work = 0;
  double plain_cost = 0;
};

}  // namespace wholebatch::plan
