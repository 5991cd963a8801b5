#pragma once

// The text form of graphs, for tests and debugging.
//
//   %0[64, 8] 2048 B = leaf  mark 64@0
//   %2[64, 8] 2048 B = aten::relu(%0)  train.py:12

#include <functional>
#include <string>
#include <string_view>

#include "ir/graph.h"

namespace wholebatch::ir {

/// Gives the user's line of a node that is a source, or nothing.
using Lines = std::function<std::string(NodeId source)>;

/// "[64, 8]"
std::string to_string(const Shape& sizes);
/// "64@0" for 64 rows in dimension 0, and "64@0*5" if each has 5 positions there.
std::string to_string(Layout layout);

/// One line a node. `remark` adds what a pass has decided about it.
std::string to_string(const Graph& graph, const Lines& lines = {},
                      const std::function<std::string(NodeId)>& remark = {});

/// Writes `text()` to standard error if the environment variable WHOLEBATCH_DUMP is "all", or has
/// `stage` among its comma-separated names.
void dump(std::string_view stage, const std::function<std::string()>& text);

}  // namespace wholebatch::ir
