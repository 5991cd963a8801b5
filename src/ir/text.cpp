#include "ir/text.h"

#include <cstdlib>
#include <iostream>

namespace wholebatch::ir {
namespace {

template <class Items, class Show>
std::string joined(const Items& items, Show show) {
  std::string text;
  for (const auto& item : items) {
    text += (text.empty() ? "" : ", ") + show(item);
  }
  return text;
}

std::string name_of(ValueId id) { return "%" + std::to_string(id); }

std::string call_of(const Graph& graph, NodeId id) {
  const Node& node = graph.node(id);
  if (node.kind != Node::Kind::Call) {
    return node.kind == Node::Kind::Leaf ? "leaf" : "stub";
  }
  return node.signature->name + "(" + joined(graph.operands(id), name_of) + ")";
}

}  // namespace

std::string to_string(const Shape& sizes) {
  return "[" + joined(sizes, [](int64_t size) { return std::to_string(size); }) + "]";
}

std::string to_string(Layout layout) {
  return std::to_string(layout.rows) + "@" + std::to_string(layout.dim) +
         (layout.inner == 1 ? "" : "*" + std::to_string(layout.inner));
}

std::string to_string(const Graph& graph, const Lines& lines,
                      const std::function<std::string(NodeId)>& remark) {
  const auto define = [&](ValueId id) {
    return name_of(id) + to_string(graph.type(id).geometry.sizes) + " " +
           std::to_string(graph.bytes(id)) + " B";
  };
  std::string text;
  const auto append = [&](const std::string& part) { text += part.empty() ? "" : "  " + part; };
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph.node(id);
    const auto results = graph.results(id);
    text += (results.empty() ? "" : joined(results, define) + " = ") + call_of(graph, id);
    for (const ValueId result : results) {
      if (const auto found = graph.marks().find(result); found != graph.marks().end()) {
        append("mark " + to_string(found->second[0]));
      }
    }
    append(remark ? remark(id) : "");
    append(lines && node.kind == Node::Kind::Call && !results.empty() && node.sources[0] != kNone
               ? lines(node.sources[0])
               : "");
    text += '\n';
  }
  return text + "return " + joined(graph.roots, name_of) + "\n";
}

void dump(std::string_view stage, const std::function<std::string()>& text) {
  const char* setting = std::getenv("WHOLEBATCH_DUMP");  // NOLINT(concurrency-mt-unsafe)
  const std::string names = "," + std::string(setting != nullptr ? setting : "") + ",";
  if (names == ",all," || names.find("," + std::string(stage) + ",") != std::string::npos) {
    std::cerr << "=== after " << stage << "\n" << text();
  }
}

}  // namespace wholebatch::ir
