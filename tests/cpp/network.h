#pragma once

// Graphs for the planner's tests, with no framework behind them.

#include <memory>
#include <string>
#include <vector>

#include "passes/extract.h"
#include "plan/planner.h"

namespace wholebatch::testing {

using ir::ValueId;

/// Every value is a matrix of floats: [rows, width] if it has the batch, and else [1, width].
class Network {
 public:
  explicit Network(int32_t rows) : rows_(rows) {}

  ValueId batch(int64_t width) { return input(rows_, width, {0, rows_, 1}); }
  ValueId unmarked(int64_t width) { return input(rows_, width, {}); }
  ValueId weight(int64_t width) { return input(1, width, {}); }

  /// Works row by row. `flops` is for each element of the result.
  ValueId map(const std::string& name, const std::vector<ValueId>& operands, int64_t width,
              double flops = 0) {
    return add(name, operands, rows_, width, flops);
  }

  /// Sums over the batch, or just combines whole values.
  ValueId sum(const std::string& name, const std::vector<ValueId>& operands, int64_t width) {
    return add(name, operands, 1, width, 0);
  }

  ValueId plus(ValueId a, ValueId b) { return add("add", {a, b}, 1, width(a), 0, true); }

  /// Says how the newest value comes from its operands, and returns it.
  ValueId relate(ValueId id, ir::Signature::Relation relation) {
    newest_->results[0].relation = relation;
    return id;
  }

  int64_t width(ValueId id) const { return graph_.type(id).geometry.sizes[1]; }
  const ir::Graph& graph() const { return graph_; }

  plan::Plan plan(const std::vector<ValueId>& roots, const plan::Limits& limits) const {
    return plan::make_plan(step(roots), limits);
  }

  ir::Graph step(const std::vector<ValueId>& roots) const {
    ir::Graph step = passes::extract(graph_, {graph_, graph_.marks()}, roots, {}).graph;
    step.number_sources();
    return step;
  }

  struct Layer {
    int64_t width;
    double flops;
  };

  /// Layers that each normalise over the batch, forward and backward. Returns the gradients.
  std::vector<ValueId> normalised_chain(const std::vector<Layer>& layers) {
    std::vector<std::array<ValueId, 3>> saved;
    ValueId x = batch(layers[0].width);
    for (const Layer layer : layers) {
      const ValueId y = map("linear", {x, weight(layer.width)}, layer.width, layer.flops);
      const ValueId statistic = sum("statistic", {y}, layer.width);
      saved.push_back({x, y, statistic});
      x = map("normalise", {y, statistic}, layer.width);
    }
    std::vector<ValueId> gradients;
    ValueId grad = map("loss", {x}, width(x));
    for (size_t i = layers.size(); i-- > 0;) {
      const auto [input, y, statistic] = saved[i];
      const ValueId sums = sum("sums", {grad, y, statistic}, width(y));
      grad = map("denormalise", {grad, y, sums}, width(y));
      gradients.push_back(sum("weight_grad", {grad, input}, width(y)));
      grad = map("input_grad", {grad}, width(input), layers[i].flops);
    }
    return gradients;
  }

 private:
  ValueId input(int64_t rows, int64_t width, ir::Layout batch) {
    const auto signature = std::make_shared<ir::Signature>();
    signature->name = "input";
    signature->kind = ir::Signature::Kind::Input;
    signature->results = {{.geometry = ir::contiguous({rows, width}, sizeof(float))}};
    const ValueId id = graph_.add_leaf(*signature);
    if (batch) {
      graph_.mark(id, {batch, ir::Layout{}});
    }
    return id;
  }

  ValueId add(const std::string& name, const std::vector<ValueId>& operands, int64_t rows,
              int64_t width, double flops, bool linear = false) {
    const auto signature = std::make_shared<ir::Signature>();
    newest_ = signature.get();
    signature->name = name;
    signature->operands.resize(operands.size());
    signature->results = {{.geometry = ir::contiguous({rows, width}, sizeof(float))}};
    signature->flops = flops * static_cast<double>(rows * width);
    signature->linear = linear;
    const auto place = [&](int64_t size) { return size == rows_ ? ir::Place{0, 1} : ir::Place{}; };
    ir::Factor factor{rows_, {}, {place(rows)}};
    for (const ValueId operand : operands) {
      factor.operands.push_back(place(graph_.type(operand).geometry.sizes[0]));
    }
    signature->rule = {{factor}, {ir::Combiner::Sum}};
    return graph_.node(graph_.add(*signature, operands)).first_result;
  }

  int32_t rows_;
  ir::Graph graph_;
  ir::Signature* newest_ = nullptr;
};

}  // namespace wholebatch::testing
