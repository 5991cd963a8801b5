#include "record/crop.h"

#include "record/kernels.h"
#include "rules/reach.h"

namespace wholebatch::record {
namespace {

/// A view as a range in each dimension of a reshaped base. Only the view's sizes differ between the
/// whole and a piece.
struct Box {
  /// The view's dimensions that have more than one row, from the innermost.
  std::vector<int64_t> dims;
  /// For each of those, the rows of the base that lie before the view, and outside it in all.
  std::vector<int64_t> begins;
  std::vector<int64_t> margins;
  /// The stride of the innermost, and the view's offset within one such step.
  int64_t unit = 1;
  int64_t offset = 0;

  static constexpr ptrdiff_t kArguments = 5;
  Stack as_arguments() const { return {dims, begins, margins, unit, offset}; }
  /// From the last of a call's arguments.
  static Box of(const Stack& arguments) {
    const auto own = arguments.end() - kArguments;
    return {own[0].toIntVector(), own[1].toIntVector(), own[2].toIntVector(), own[3].toInt(),
            own[4].toInt()};
  }

  /// The view with these sizes, of a dense base.
  at::Tensor within(const at::Tensor& base, at::IntArrayRef sizes) const {
    ir::Geometry view{sizes.vec(), ir::Shape(sizes.size(), 1), offset, base.element_size()};
    int64_t stride = unit;
    for (size_t i = 0; i < dims.size(); ++i) {
      view.strides[dims[i]] = stride;
      view.offset += begins[i] * stride;
      stride *= sizes[dims[i]] + margins[i];
    }
    TORCH_INTERNAL_ASSERT(stride == base.numel(), "wholebatch: a slice does not fit its base");
    return alias(base, view, element_of(base));
  }
};

std::optional<Box> find_box(const TensorType& base_type, const TensorType& view_type) {
  const ir::Geometry& base = base_type.geometry;
  const ir::Geometry& view = view_type.geometry;
  if (view_type.element != base_type.element.resolved() || view_type.element != base_type.element ||
      view.numel() < 2 || view.numel() >= base.numel()) {
    return std::nullopt;
  }
  Box box;
  for (int64_t dim = 0; dim < view.rank(); ++dim) {
    if (view.sizes[dim] > 1) {
      box.dims.push_back(dim);
    }
  }
  std::ranges::sort(box.dims, {}, [&](int64_t dim) { return view.strides[dim]; });
  box.unit = view.strides[box.dims[0]];
  if (box.unit == 0) {
    return std::nullopt;
  }
  box.offset = view.offset % box.unit;
  for (size_t i = 0; i < box.dims.size(); ++i) {
    const int64_t stride = view.strides[box.dims[i]];
    const int64_t next = i + 1 < box.dims.size() ? view.strides[box.dims[i + 1]] : base.numel();
    box.begins.push_back(view.offset % next / stride);
    box.margins.push_back(next / stride - view.sizes[box.dims[i]]);
    if (next % stride != 0 || box.begins[i] > box.margins[i]) {
      return std::nullopt;
    }
  }
  return box;
}

/// Where `length` rows that are `stride` apart lie in a dense tensor.
ir::Place place_in(const ir::Geometry& base, int64_t stride, int64_t length) {
  for (int32_t dim = 0; dim < base.rank(); ++dim) {
    const int64_t step = base.strides[dim];
    if (base.sizes[dim] > 1 && stride % step == 0 &&
        step * base.sizes[dim] % (stride * length) == 0) {
      return {dim, stride / step, 1, length};
    }
  }
  return {};
}

/// The rule from the base to the view, with the halos of writing through it. It is empty unless
/// something slides.
ir::Rule box_rule(const ir::Geometry& base, const ir::Geometry& view, const Box& box) {
  ir::Rule rule{{}, {ir::Combiner::None}};
  std::vector<bool> is_full(view.rank());
  for (size_t i = 0; i < box.dims.size(); ++i) {
    const auto dim = static_cast<int32_t>(box.dims[i]);
    const int64_t size = view.sizes[dim];
    const ir::Place place = place_in(base, view.strides[dim], size + box.margins[i]);
    is_full[dim] = box.margins[i] == 0;
    if (place && rules::is_shift(size, place.length)) {
      rule.factors.push_back({.size = size,
                              .operands = {place},
                              .results = {{dim, 1, 1, size}},
                              .slides = true,
                              .halo = std::max(box.begins[i], box.margins[i] - box.begins[i])});
    }
  }
  if (!rule.factors.empty()) {
    std::ranges::copy_if(ir::view_rule(base, view).factors, std::back_inserter(rule.factors),
                         [&](const ir::Factor& factor) { return is_full[factor.results[0].dim]; });
  }
  return rule;
}

void crop(const Stack& arguments, at::TensorList results) {
  results[0].copy_(Box::of(arguments).within(arguments[0].toTensor(), results[0].sizes()));
}

void paste(const Stack& arguments, at::TensorList results) {
  const at::Tensor& source = arguments[1].toTensor();
  results[0].copy_(arguments[0].toTensor());
  Box::of(arguments).within(results[0], source.sizes()).copy_(source);
}

/// A graph of one kernel, which gets the box after its operands. `finish` completes the kernel.
template <class Finish>
std::shared_ptr<const ir::Graph> expansion(const TensorType& base, const TensorType& view,
                                           bool writes, Finish finish) {
  const std::optional<Box> box = find_box(base, view);
  ir::Rule rule = box ? box_rule(base.geometry, view.geometry, *box) : ir::Rule();
  if (!box || rule.factors.empty()) {
    return nullptr;
  }
  const auto kernel = std::make_shared<Kernel>();
  const auto graph = std::make_shared<ir::Graph>();
  std::vector<ir::ValueId> leaves;
  RecordedCall& call = kernel->call;
  call.operand_types = writes ? std::vector{base, view.densified()} : std::vector{base};
  for (const TensorType& type : call.operand_types) {
    leaves.push_back(graph->add_leaf(*input_kernel(type)));
    call.operand_positions.push_back({static_cast<int32_t>(call.arguments.size())});
    call.arguments.emplace_back(at::Tensor());
    kernel->operands.emplace_back();
  }
  std::ranges::copy(box->as_arguments(), std::back_inserter(call.arguments));
  kernel->add_result(writes ? base : view.densified());
  kernel->results[0].relation = Kernel::Relation::Follows;
  kernel->rule = std::move(rule);
  finish(*kernel);
  graph->roots = {graph->node(graph->add(*kernel, leaves)).first_result};
  return graph;
}

}  // namespace

std::shared_ptr<const ir::Graph> crop_expansion(const TensorType& base, const TensorType& view) {
  return expansion(base, view, /*writes=*/false, [](Kernel& kernel) {
    kernel.name = "crop";
    kernel.implementation.direct = crop;
    for (ir::Factor& factor : kernel.rule.factors) {
      factor.halo = 0;
    }
  });
}

std::shared_ptr<const ir::Graph> paste_expansion(const TensorType& base, const TensorType& view) {
  return expansion(base, view, /*writes=*/true, [](Kernel& kernel) {
    kernel.name = "paste";
    kernel.operands[0].reusable = true;
    kernel.implementation.direct = paste;
    kernel.implementation.takes_any_strides = true;
    for (ir::Factor& factor : kernel.rule.factors) {
      factor.operands.push_back(std::exchange(factor.results[0], factor.operands[0]));
    }
  });
}

}  // namespace wholebatch::record
