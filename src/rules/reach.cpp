#include "rules/reach.h"

namespace wholebatch::rules {
namespace {

int64_t steps_over(int64_t rows, int64_t step) {
  return (std::max<int64_t>(rows, 0) + step - 1) / step;
}

bool is_backward(const Builder& builder) { return builder.index("grad_output") >= 0; }

/// Whether the results are sums over space, as the gradients of a filter and a bias are.
bool makes_sums(const Builder& builder) {
  return builder.has("output_mask") && !builder["output_mask"].toBoolList()[0];
}

std::vector<int32_t> operands_among(const Builder& builder,
                                    std::initializer_list<std::string_view> names) {
  std::vector<int32_t> found;
  for (const std::string_view name : names) {
    if (builder.has(name)) {
      found.push_back(builder.operand(name));
    }
  }
  return found;
}

std::vector<int32_t> like_input(const Builder& builder) {
  return operands_among(builder, {"self", "input"});
}

std::vector<int32_t> like_output(const Builder& builder) {
  return operands_among(builder, {"grad_output", "indices"});
}

}  // namespace

std::vector<Extent> extents(const Builder& builder, int count) {
  if (builder.kernel().results.empty()) {
    return {};
  }
  const std::vector<int32_t> inputs = like_input(builder);
  const ir::Geometry& result = builder.result_geometry(0);
  const ir::Geometry& input = inputs.empty() ? result : builder.operand_geometry(inputs[0]);
  const ir::Geometry& output =
      is_backward(builder) ? builder.operand_geometry(builder.operand("grad_output")) : result;
  std::vector<Extent> found;
  if (input.rank() == output.rank() && input.rank() >= count && input.numel() > 0 &&
      output.numel() > 0) {
    for (int32_t index = 0; index < count; ++index) {
      const int32_t dim = input.rank() - count + index;
      found.push_back({index, input.sizes[dim], output.sizes[dim],
                       is_backward(builder) && !makes_sums(builder)});
    }
  }
  return found;
}

void slide(Builder& builder, int count, Measure measure) {
  const Kernel& kernel = builder.kernel();
  for (const Extent& extent : extents(builder, count)) {
    const std::optional<Reach> reach = measure(extent);
    if (!reach || extent.input < reach->least_input) {
      continue;
    }
    const int32_t dim = builder.operand_geometry(0).rank() - count + extent.index;
    ir::Factor factor;
    // The shortest piece, of one row, is then still a call that the kernel takes.
    factor.size = 1 + std::min((extent.input - reach->least_input) / reach->input_step,
                               (extent.output - 1) / reach->output_step);
    // Where rows pair off, as under a filter of one tap, any set of them is a piece.
    factor.slides = reach->halo > 0 || factor.size != extent.input || factor.size != extent.output;
    const auto place = [&](int64_t step, int64_t length) {
      return factor.slides ? ir::Place{dim, 1, step, length} : ir::Place{dim};
    };
    const ir::Place input = place(reach->input_step, extent.input);
    const ir::Place output = place(reach->output_step, extent.output);
    factor.operands.resize(kernel.operands.size());
    for (const int32_t operand : like_input(builder)) {
      factor.operands[operand] = input;
    }
    for (const int32_t operand : like_output(builder)) {
      factor.operands[operand] = output;
    }
    factor.halo = reach->halo;
    if (makes_sums(builder)) {
      factor.results.resize(kernel.results.size());
      factor.terms = factor.slides ? builder.operand("grad_output") : -1;
    } else {
      factor.results.assign(kernel.results.size(), extent.is_reverse ? input : output);
    }
    builder.add_factor(std::move(factor));
  }
}

int64_t Windows::gather_halo(int64_t fine, int64_t coarse) const {
  return steps_over(std::max(padding, (coarse - 1) * stride - padding + span - fine), stride);
}

int64_t Windows::scatter_halo(int64_t fine, int64_t coarse) const {
  return steps_over(std::max(span - stride - padding, fine - coarse * stride + padding), stride);
}

void append_ranges(Builder& builder, int count, int32_t operand) {
  const ir::Geometry& whole =
      operand < 0 ? builder.result_geometry(0) : builder.operand_geometry(operand);
  for (int32_t dim = whole.rank() - count; dim < whole.rank(); ++dim) {
    builder.holds_start({builder.append_argument(0), operand, dim});
    builder.append_argument(whole.sizes[dim]);
  }
}

std::vector<ops::Range> last_ranges(const Stack& arguments, at::IntArrayRef sizes) {
  std::vector<ops::Range> ranges;
  for (auto next = arguments.end() - 2 * std::ssize(sizes); const int64_t size : sizes) {
    ranges.push_back({next[0].toInt(), size, next[1].toInt()});
    next += 2;
  }
  return ranges;
}

std::vector<ops::Range> pop_ranges(Stack& arguments, at::IntArrayRef sizes) {
  std::vector<ops::Range> ranges = last_ranges(arguments, sizes);
  arguments.resize(arguments.size() - 2 * sizes.size());
  return ranges;
}

int64_t item_of(const Call& call, std::string_view name, int32_t index, int64_t otherwise) {
  const std::vector<int64_t> list =
      call.has(name) ? call[name].toIntVector() : std::vector<int64_t>();
  return list.empty() ? otherwise : list[std::min<size_t>(index, list.size() - 1)];
}

}  // namespace wholebatch::rules
