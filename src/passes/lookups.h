#pragma once

// Which side of a lookup stays whole. See Note [Lookups].

#include <optional>
#include <utility>
#include <vector>

#include "ir/graph.h"

namespace wholebatch::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

class Cuts;

struct Lookup {
  /// Its result has the entries. Otherwise that is the table.
  bool takes = false;
  /// Its first factor along the entries, by index, or kNone.
  int32_t first_entries = kNone;
  int64_t entries = 1;
  int64_t entry_bytes = 0;
  int64_t table_bytes = 0;

  /// Whether it is better cut along its table, or can be cut no other way.
  bool suits_table() const;
};

std::optional<Lookup> find_lookup(const Graph& graph, NodeId id);

/// The cut along its entries of a lookup whose table has an axis in this layout. Empty if it has
/// none.
Cut cut_along_entries(const Graph& graph, NodeId id, Layout in_table);

/// Of the lookups that are cut along their entries, those that are better cut along their tables.
struct TurnedLookups {
  /// With the cut that their table has.
  std::vector<std::pair<NodeId, Cut>> taking;
  /// The readers of their results will say how.
  std::vector<NodeId> putting;
};

TurnedLookups turn_lookups(const Cuts& cuts);

}  // namespace wholebatch::passes
