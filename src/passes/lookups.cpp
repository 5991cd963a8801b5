#include "passes/lookups.h"

#include <algorithm>
#include <map>
#include <set>

#include "passes/cuts.h"

namespace wholebatch::passes {
namespace {

using Side = Factor::Side;

/// Each piece of a table goes through all the entries, so that has to save some memory.
bool are_few(int64_t entry_bytes, int64_t table_bytes) {
  return 5 * entry_bytes <= 4 * table_bytes;
}

}  // namespace

bool Lookup::suits_table() const {
  return first_entries == kNone || are_few(entry_bytes, table_bytes);
}

std::optional<Lookup> find_lookup(const Graph& graph, NodeId id) {
  const Node& node = graph.node(id);
  if (node.kind != Node::Kind::Call) {
    return std::nullopt;
  }
  std::optional<Lookup> found;
  for (int32_t index = 0; const Factor& factor : node.signature->rule.factors) {
    if (factor.side != Side::None) {
      Lookup& lookup = found ? *found : found.emplace();
      lookup.takes = static_cast<bool>(factor.results[0]) == (factor.side == Side::Entries);
      if (factor.side == Side::Entries) {
        lookup.first_entries = lookup.first_entries == kNone ? index : lookup.first_entries;
        lookup.entries *= factor.size;
      }
    }
    ++index;
  }
  if (found) {
    const auto operands = graph.operands(id);
    found->table_bytes = graph.bytes(operands[0]);
    found->entry_bytes = found->takes ? graph.bytes(node.first_result) : 0;
    for (const ValueId operand : operands.subspan(1)) {
      found->entry_bytes += graph.bytes(operand);
    }
  }
  return found;
}

Cut cut_along_entries(const Graph& graph, NodeId id, Layout in_table) {
  const int32_t index = find_lookup(graph, id).value().first_entries;
  const int64_t size = index != kNone ? graph.node(id).signature->rule.factors[index].size : 0;
  if (size < 2 || size > INT32_MAX) {
    return {};
  }
  // The rows of a permutation go on to meet those that were not permuted.
  const bool is_as_long = size == graph.type(graph.operands(id)[0]).geometry.sizes[in_table.dim];
  return is_as_long ? Cut{index, in_table.rows, in_table.inner}
                    : Cut{index, static_cast<int32_t>(size), 1};
}

TurnedLookups turn_lookups(const Cuts& cuts) {
  const Graph& graph = cuts.graph();
  std::vector<std::pair<NodeId, Lookup>> lookups;
  // The experts of a layer each take few rows of one table, and all of them together.
  std::map<ValueId, int64_t> taken_bytes;
  for (const NodeId id : graph.nodes()) {
    if (graph.node(id).signature->rule.side(cuts.cut(id)) == Side::Entries) {
      const Lookup lookup = lookups.emplace_back(id, find_lookup(graph, id).value()).second;
      taken_bytes[graph.buffer(graph.operands(id)[0])] += lookup.takes ? lookup.entry_bytes : 0;
    }
  }
  TurnedLookups turned;
  // What is put back into a table of the same size, at as many entries, stays as it was taken.
  std::set<std::pair<int64_t, int64_t>> unturned;
  for (const auto& [id, lookup] : lookups) {
    const ValueId table = graph.operands(id)[0];
    const Rule& rule = graph.node(id).signature->rule;
    const Cut cut = rule.cut_for_operand(0, cuts.split(table));
    if (lookup.takes && rule.side(cut) == Side::Table) {
      if (are_few(taken_bytes[graph.buffer(table)], lookup.table_bytes)) {
        turned.taking.emplace_back(id, cut);
      } else {
        unturned.emplace(lookup.table_bytes, lookup.entries);
      }
    }
  }
  for (const auto& [id, lookup] : lookups) {
    const auto& factors = graph.node(id).signature->rule.factors;
    if (!lookup.takes && lookup.suits_table() &&
        std::ranges::count(factors, Side::Table, &Factor::side) > 0 &&
        !unturned.contains({lookup.table_bytes, lookup.entries})) {
      turned.putting.push_back(id);
    }
  }
  return turned;
}

}  // namespace wholebatch::passes
