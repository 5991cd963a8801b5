#include "record/diagonals.h"

#include "ir/graph.h"
#include "record/kernels.h"

namespace wholebatch::record {
namespace {

bool is_diagonal(const TensorType& base, const TensorType& view) {
  const ir::Shape& sizes = base.geometry.sizes;
  return base.element == view.element && sizes.size() == 2 && sizes[0] == sizes[1] &&
         sizes[0] > 1 && view.geometry.offset == 0 && view.geometry.sizes == ir::Shape{sizes[0]} &&
         view.geometry.strides[0] == sizes[0] + 1;
}

void take(const Stack& arguments, at::TensorList results) {
  results[0].copy_(arguments[0].toTensor().diagonal(arguments.back().toInt()));
}

void put(const Stack& arguments, at::TensorList results) {
  results[0].copy_(arguments[0].toTensor());
  results[0].diagonal(arguments.back().toInt()).copy_(arguments[1].toTensor());
}

/// A kernel that is cut along `dim` of the matrix. It writes the diagonal if that is an operand.
std::shared_ptr<Kernel> along(int32_t dim, const TensorType& matrix, const TensorType& diagonal,
                              bool writes) {
  auto kernel = std::make_shared<Kernel>();
  kernel->name = "diagonal";
  ir::Factor factor{.size = matrix.geometry.sizes[0], .is_ordered = true};
  const auto add_operand = [&](const TensorType& type, int32_t at, bool reusable) {
    kernel->call.operand_positions.push_back({static_cast<int32_t>(kernel->operands.size())});
    kernel->call.operand_types.push_back(type);
    kernel->call.arguments.emplace_back(at::Tensor());
    kernel->operands.push_back({.reusable = reusable});
    factor.operands.push_back({at});
  };
  add_operand(matrix, dim, writes);
  if (writes) {
    add_operand(diagonal, 0, false);
  }
  kernel->add_result(writes ? matrix : diagonal);
  kernel->results[0].relation = Kernel::Relation::Follows;
  factor.results.push_back({writes ? dim : 0});
  kernel->rule.factors.push_back(std::move(factor));
  kernel->slicing.start_arguments.push_back(
      {static_cast<int32_t>(kernel->call.arguments.size()), 0, dim, dim == 0 ? 1 : -1});
  kernel->call.arguments.emplace_back(0);
  kernel->implementation.direct = writes ? put : take;
  kernel->implementation.takes_any_strides = true;
  return kernel;
}

std::shared_ptr<const ir::Graph> graph_of(const Kernel& part) {
  auto graph = std::make_shared<ir::Graph>();
  std::vector<ir::ValueId> leaves;
  leaves.reserve(part.call.operand_types.size());
  for (const TensorType& type : part.call.operand_types) {
    leaves.push_back(graph->add_leaf(*input_kernel(type)));
  }
  graph->roots = {graph->node(graph->add(part, leaves)).first_result};
  return graph;
}

}  // namespace

// Both dimensions of the matrix lie in the one of the diagonal, so no one rule can have both.
void expand_diagonal(Kernel& kernel, const TensorType& base, const TensorType& view) {
  if (is_diagonal(base, view)) {
    const bool writes = kernel.kind != Kernel::Kind::View;
    const std::shared_ptr<Kernel> by_rows = along(0, base, view.densified(), writes);
    by_rows->expansion = graph_of(*along(1, base, view.densified(), writes));
    kernel.expansion = graph_of(*by_rows);
  }
}

}  // namespace wholebatch::record
