#include "block/spares.h"

#include <set>

namespace wholebatch {
namespace {

/// `id` is a value of the recorded graph.
bool computes(const passes::Extract& step, ir::ValueId id) {
  const ir::ValueId in_step = id < std::ssize(step.new_values) ? step.new_values[id] : ir::kNone;
  return in_step != ir::kNone &&
         step.graph.node(step.graph.value(in_step).node).kind == ir::Node::Kind::Call;
}

bool can_be_spare(const ir::Graph& graph, ir::ValueId id) {
  return graph.buffer(id) == id && !graph.type(id).opaque && graph.bytes(id) > 0;
}

}  // namespace

Values live_spares(const record::Trace& trace, const passes::Extract& step, const Values& live,
                   const Values& held) {
  Values spares;
  trace.graph().walk(live, [&](ir::ValueId id) {
    if (std::ranges::binary_search(held, id)) {
      return false;
    }
    const bool is_spare = computes(step, id) && can_be_spare(trace.graph(), id);
    if (is_spare) {
      spares.push_back(id);
    }
    return !is_spare;
  });
  std::ranges::sort(spares);
  return spares;
}

Values reused_spares(const record::Trace& trace, const passes::Extract& step, const Values& held,
                     int64_t room) {
  const ir::Graph& graph = trace.graph();
  std::set<ir::ValueId> open;
  const auto open_inputs = [&](ir::NodeId node) {
    graph.for_inputs(node, [&](size_t, ir::ValueId input) {
      const ir::ValueId id = graph.buffer(input);
      if (computes(step, id) && trace.was_evaluated(graph.value(id).node) &&
          !std::ranges::binary_search(held, id)) {
        open.insert(id);
      }
    });
  };
  for (const ir::NodeId id : step.graph.nodes()) {
    if (step.graph.node(id).kind == ir::Node::Kind::Call &&
        !trace.was_evaluated(step.old_nodes[id])) {
      open_inputs(step.old_nodes[id]);
    }
  }
  Values spares;
  while (!open.empty()) {  // The latest first, since they save the most.
    const ir::ValueId id = open.extract(std::prev(open.end())).value();
    if (can_be_spare(graph, id) && graph.bytes(id) <= room) {
      spares.push_back(id);
      room -= graph.bytes(id);
    } else {
      open_inputs(graph.value(id).node);
    }
  }
  std::ranges::reverse(spares);
  return spares;
}

}  // namespace wholebatch
