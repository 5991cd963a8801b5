#pragma once

// Which operators really ran in pieces, and which were really lowered or expanded. The rule checker
// reads this, so that a comparison in which nothing was split proves nothing.

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <string>
#include <utility>

namespace wholebatch::rules {

enum class Use : uint8_t { Cut, Lowered, Expanded, Slid };

/// Counts by "namespace::name.overload".
using Tally = std::map<std::pair<std::string, Use>, int64_t>;

/// Uses are counted from a `start_tally` to its `stop_tally`, in all threads. Pairs may overlap.
/// Both return the counts of the process so far.
Tally start_tally();
Tally stop_tally();

void note_use(const c10::OperatorHandle& op, Use use);

}  // namespace wholebatch::rules
