#pragma once

// The graph of one row of a sweep. See Note [Nesting].

#include "passes/pieces.h"
#include "plan/plan.h"

namespace wholebatch::plan {

struct RowGraph {
  Graph graph;
  /// It has no plan yet.
  Body body;
};

RowGraph make_row_graph(const Program& program, const Script& script, passes::Pieces& pieces);

}  // namespace wholebatch::plan
