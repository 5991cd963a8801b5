#include "ir/verify.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace wholebatch::ir {
namespace {

bool fits(const Factor& factor, Place place, const Shape& sizes) {
  if (!place || factor.size == 0 || std::ranges::count(sizes, 0) > 0) {
    return true;
  }
  const int64_t rows = factor.slides ? place.length : factor.size;
  return place.dim < std::ssize(sizes) && sizes[place.dim] % (rows * place.inner) == 0;
}

void verify_factor(const Graph& graph, NodeId id, const Factor& factor) {
  const Signature& signature = *graph.node(id).signature;
  const auto operands = graph.operands(id);
  if (factor.operands.size() != operands.size() ||
      factor.results.size() != signature.results.size()) {
    reject(graph, id, "has a factor without a place for each tensor");
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!fits(factor, factor.operands[i], graph.type(operands[i]).geometry.sizes)) {
      reject(graph, id, "has a factor that does not fit operand " + std::to_string(i));
    }
  }
  for (size_t r = 0; r < signature.results.size(); ++r) {
    if (!fits(factor, factor.results[r], signature.results[r].geometry.sizes)) {
      reject(graph, id, "has a factor that does not fit result " + std::to_string(r));
    }
    if (factor.slides && !factor.results[r] && factor.terms < 0) {
      reject(graph, id, "sums over a sliding factor that has no terms");
    }
  }
}

}  // namespace

bool should_verify() {
  const char* setting = std::getenv("WHOLEBATCH_VERIFY");  // NOLINT(concurrency-mt-unsafe)
  return setting != nullptr && std::string_view(setting) == "1";
}

void reject(const Graph& graph, NodeId id, const std::string& fault) {
  throw std::logic_error("wholebatch: internal error: node " + std::to_string(id) + " (" +
                         graph.node(id).signature->name + ") " + fault);
}

void verify(const Graph& graph) {
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph.node(id);
    if (node.kind != Node::Kind::Call) {
      continue;
    }
    if (std::ranges::any_of(graph.operands(id), [&](ValueId value) {
          return value < 0 || value >= node.first_result;
        })) {
      reject(graph, id, "comes before one of its operands");
    }
    graph.for_inputs(id, [&](size_t, ValueId value) {
      const Node& producer = graph.node(graph.value(value).node);
      if (producer.kind == Node::Kind::Stub) {
        reject(graph, id, "reads a value that has no data");
      }
    });
    for (const Factor& factor : node.signature->rule.factors) {
      verify_factor(graph, id, factor);
    }
  }
}

}  // namespace wholebatch::ir
