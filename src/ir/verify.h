#pragma once

#include "ir/graph.h"

namespace wholebatch::ir {

/// Whether the environment variable WHOLEBATCH_VERIFY asks for checks between the passes.
bool should_verify();

/// Throws std::logic_error unless the graph is in order and its rules fit its shapes.
void verify(const Graph& graph);

/// Throws that error for one node.
[[noreturn]] void reject(const Graph& graph, NodeId id, const std::string& fault);

}  // namespace wholebatch::ir
