// The factors along which an image or a volume is cut in space. See Note [Halos].

#include <ATen/Context.h>

#include <bit>
#include <limits>
#include <numeric>
#include <ranges>

#include "rules/reach.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;

// Convolutions.

Windows filter_windows(const Builder& builder, int32_t index) {
  const int64_t taps = builder.tensor("weight").size(2 + index);
  return {(taps - 1) * item_of(builder, "dilation", index, 1) + 1,
          item_of(builder, "stride", index, 1), item_of(builder, "padding", index, 0)};
}

/// Double backward makes a filter's gradient by a convolution whose "weight" is an image, and whose
/// result is as small as a filter. The two images slide together, and the result is their sum.
bool is_filter_an_image(const Builder& builder, const Extent& extent) {
  return !builder.flag("transposed") && !builder.has("grad_output") && !builder.has("bias") &&
         builder.integer("groups") == 1 &&
         builder.tensor("weight").size(2 + extent.index) > extent.output;
}

void slide_filter(Builder& builder, const Extent& extent) {
  const int32_t dim = 2 + extent.index;
  const int64_t taps = builder.tensor("weight").size(dim);
  const Windows filter = filter_windows(builder, extent.index);
  const Windows windows{(extent.output - 1) * filter.stride + 1,
                        item_of(builder, "dilation", extent.index, 1), filter.padding};
  builder.add_factor({.size = std::min(taps, 1 + (extent.input - 1) / windows.stride),
                      .operands = {{dim, 1, windows.stride, extent.input}, {dim, 1, 1, taps}},
                      .results = {{}},
                      .slides = true,
                      .halo = windows.gather_halo(extent.input, taps),
                      .terms = builder.operand("weight")});
}

void sliding_convolution(Builder& builder) {
  const bool is_transposed = builder.flag("transposed");
  const auto count = static_cast<int>(builder.tensor("weight").dim()) - 2;
  const bool mixes_results = builder.has("output_mask") && builder["output_mask"].toBoolList()[0] &&
                             builder.kernel().results.size() > 1;
  if (mixes_results || builder.tensor("input").dim() != count + 2) {
    return;
  }
  slide(builder, count, [&](const Extent& extent) -> std::optional<Reach> {
    if (is_filter_an_image(builder, extent)) {
      slide_filter(builder, extent);
      return std::nullopt;
    }
    const Windows windows = filter_windows(builder, extent.index);
    const int64_t fine = is_transposed ? extent.output : extent.input;
    const int64_t coarse = is_transposed ? extent.input : extent.output;
    return Reach{is_transposed ? 1 : windows.stride, is_transposed ? windows.stride : 1,
                 is_transposed == extent.is_reverse ? windows.gather_halo(fine, coarse)
                                                    : windows.scatter_halo(fine, coarse)};
  });
}

// Note [Thin pieces]
// On a CPU, ATen takes a single example for small if its first four sizes multiply to no more than
// this, and then unfolds its patches. A slab of a volume passes for small whatever its width. It
// would take ten times as long as in oneDNN, and 27 times its own memory. An input in oneDNN's
// layout always goes to oneDNN.
constexpr int64_t kSmallExample = 20480;

void call_onednn(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue& argument = stack[argument_index(op.schema(), "input")];
  if (const Tensor input = argument.toTensor();
      input.size(0) == 1 && c10::multiply_integers(input.sizes().slice(0, 4)) <= kSmallExample &&
      at::globalContext().userEnabledMkldnn()) {
    argument = input.to_mkldnn();
    // With such an input ATen ignores the strides of the bias.
    const Call call(op, stack);
    if (call.has("bias")) {
      stack[call.index("bias")] = call.tensor("bias").contiguous();
    }
  }
  op.callBoxed(stack);
  if (const Tensor result = stack[0].toOptional<Tensor>().value_or(Tensor());
      result.defined() && result.is_mkldnn()) {
    stack[0] = result.to_dense();
  }
}

/// oneDNN cannot pad the result of a transposed convolution by a whole stride.
bool pads_a_stride(const Builder& builder) {
  return builder.flag("transposed") &&
         std::ranges::any_of(std::views::iota(2, builder.operand_geometry(0).rank()), [&](int dim) {
           return item_of(builder, "output_padding", dim - 2, 0) >=
                  item_of(builder, "stride", dim - 2, 1);
         });
}

/// The workspace of a large example is that of oneDNN. This makes it hold for the example's pieces.
void allow_for_thin_pieces(Builder& builder) {
  Kernel& kernel = builder.kernel();
  const int32_t input = builder.operand("input");
  const auto& [x, element] = kernel.call.operand_types[input];
  const Tensor weight = builder.tensor("weight");
  if (element != Element{at::kFloat} || !at::hasMKLDNN() || kernel.flops == 0 ||
      x.numel() / x.sizes[0] <= kSmallExample || pads_a_stride(builder) ||
      weight.numel() == weight.size(0) * weight.size(1)) {
    return;
  }
  if (x.rank() > 3) {
    kernel.implementation.substitute = call_onednn;
    kernel.operands[input].workspace += x.rank() == 5 ? x.bytes() : 0;  // Its copy in that layout.
  } else if (builder.integer("groups") == 1) {
    // A sequence cannot take that layout, but the patches of a small one are small.
    for (const Extent& extent : extents(builder, 1)) {
      const int64_t positions = builder.flag("transposed") ? extent.input : extent.output;
      const int64_t patches = positions * weight.size(1) * weight.size(2) * x.itemsize;
      kernel.fixed_workspace += patches / (x.numel() / x.sizes[0] / kSmallExample);
    }
  }
}

// Pooling.

Describe pool(int count, bool averages) {
  return [=](Builder& builder) {
    slide(builder, count, [&](const Extent& extent) {
      const int64_t size = item_of(builder, "kernel_size", extent.index, 1);
      const Windows windows{(size - 1) * item_of(builder, "dilation", extent.index, 1) + 1,
                            item_of(builder, "stride", extent.index, size),
                            item_of(builder, "padding", extent.index, 0)};
      const int64_t gather = windows.gather_halo(extent.input, extent.output);
      const int64_t scatter = windows.scatter_halo(extent.input, extent.output);
      // A window that reaches past a piece may get another divisor, and spread that.
      const int64_t halo = extent.is_reverse ? scatter + (averages ? gather : 0) : gather;
      return Reach{windows.stride, 1, halo, windows.span};
    });
  };
}

/// The windows repeat after each part that both lengths can be divided into.
Describe adaptive_pool(int count) {
  return [count](Builder& builder) {
    slide(builder, count, [](const Extent& extent) {
      const int64_t parts = std::gcd(extent.input, extent.output);
      return Reach{extent.input / parts, extent.output / parts};
    });
    if (builder.has("output_size")) {
      builder.holds_shape("output_size");
    }
  };
}

// Note [Pooling indices]
// The indices of max pooling count from the start of a plane. In the graph that is always the whole
// plane, so they mean the same in every piece and to the user. They are converted on their way into
// and out of the kernel.

template <int kCount>
void call_with_indices(const c10::OperatorHandle& op, Stack& stack) {
  const Call call(op, stack);
  const at::IntArrayRef sizes = call["self"].toTensor().sizes();
  const auto ranges = pop_ranges(stack, sizes.slice(sizes.size() - kCount));
  const bool is_backward = call.has("indices");
  if (is_backward) {
    std::tie(stack[call.index("grad_output")], stack[call.index("indices")]) =
        ops::into_piece(call.tensor("grad_output"), call.tensor("indices"), ranges);
  }
  op.callBoxed(stack);
  if (!is_backward) {
    ops::out_of_piece(stack[1].toTensor(), ranges);
  }
}

template <int kCount>
void converts_indices(Builder& builder) {
  Kernel& kernel = builder.kernel();
  kernel.implementation.substitute = call_with_indices<kCount>;
  append_ranges(builder, kCount, builder.operand("self"));
  if (builder.has("indices")) {
    const int32_t indices = builder.operand("indices");
    kernel.operands[indices].workspace += 3 * builder.operand_geometry(indices).bytes();
  } else {
    kernel.results[1].workspace += builder.result_geometry(1).bytes();
  }
}

/// The one index of a plane lies in some piece, and the others drop it.
template <int kCount>
void global_max_pool_backward(Builder& builder) {
  const std::vector<Extent> all = extents(builder, kCount);
  if (std::ranges::all_of(all, [](const Extent& extent) { return extent.output == 1; })) {
    for (const Extent& extent : all) {
      const ir::Place place{builder.result_geometry(0).rank() - kCount + extent.index};
      builder.add_factor({.size = extent.input, .operands = {{}, place, {}}, .results = {place}});
    }
  }
}

// Padding.

/// The rows that are added before and after. The list starts with the last dimension.
std::pair<int64_t, int64_t> pads_of(const std::vector<int64_t>& list, int32_t index) {
  const size_t first = list.size() - 2 - 2 * index;
  return {list[first], list[first + 1]};
}

void sliding_pad(Builder& builder) {
  const std::vector<int64_t> list = builder["pad"].toIntVector();
  slide(builder, std::ssize(list) / 2, [&](const Extent& extent) -> std::optional<Reach> {
    const auto [before, after] = pads_of(list, extent.index);
    if (before == 0 && after == 0) {
      return std::nullopt;  // It has a label.
    }
    return Reach{.halo = std::max<int64_t>({before, after, 0}),
                 .least_input = 1 - std::min<int64_t>(before, 0) - std::min<int64_t>(after, 0)};
  });
}

/// Reflection and replication. Their backward adds the padding's gradient to rows of the input.
void edge_pad(Builder& builder) {
  const std::vector<int64_t> list = builder["padding"].toIntVector();
  slide(builder, std::ssize(list) / 2, [&](const Extent& extent) {
    const auto [before, after] = pads_of(list, extent.index);
    const int64_t most = std::max(std::abs(before), std::abs(after));
    return Reach{.halo = most + (extent.is_reverse && most > 0 ? 1 : 0),
                 .least_input = 1 + std::abs(before) + std::abs(after)};
  });
}

void sliding_slice_backward(Builder& builder) {
  const ir::Geometry& result = builder.result_geometry(0);
  const ir::Geometry& grad = builder.operand_geometry(0);
  if (builder.integer("step") != 1 || grad.numel() == 0 || grad.rank() != result.rank()) {
    return;
  }
  const auto dim = static_cast<int32_t>(builder.dims("dim", result.rank()).at(0));
  const int64_t length = result.sizes[dim];
  const int64_t start = builder.integer("start");
  const int64_t end = builder.integer("end");
  const int64_t before = std::clamp<int64_t>(start < 0 ? start + length : start, 0, length);
  const int64_t after = length - std::clamp<int64_t>(end < 0 ? end + length : end, 0, length);
  if (before + grad.sizes[dim] + after != length || !is_shift(grad.sizes[dim], length)) {
    return;
  }
  // Counted from its own end, each bound holds for any piece.
  Stack& arguments = builder.kernel().call.arguments;
  arguments[builder.index("start")] = before;
  arguments[builder.index("end")] = after > 0 ? -after : std::numeric_limits<int64_t>::max();
  builder.add_factor({.size = grad.sizes[dim],
                      .operands = {{dim, 1, 1, grad.sizes[dim]}},
                      .results = {{dim, 1, 1, length}},
                      .slides = true,
                      .halo = std::max(before, after)});
}

// Interpolation.

/// A filter, by the rows of the coarser tensor that it reaches.
enum class Filter : uint8_t { Nearest, Linear, Cubic, Lanczos };

/// ATen finds the source of a row by multiplying with a rounded scale. Whether that gives a piece
/// the sources and, but for rounding, the weights that its rows have in the whole.
template <class Real>
bool rounds_alike(const Extent& extent, Filter filter) {
  const Real scale = static_cast<Real>(extent.input) / static_cast<Real>(extent.output);
  const Real error = std::numeric_limits<Real>::epsilon() * std::max(extent.input, extent.output);
  if (extent.input >= extent.output ||
      std::has_single_bit<uint64_t>(extent.output / extent.input)) {
    return error <= 1;
  }
  if (filter != Filter::Nearest) {
    return error < 1e-3;
  }
  const int64_t factor = extent.output / extent.input;
  return error < 0.25 &&
         std::ranges::all_of(
             std::views::iota(int64_t{0}, extent.input),
             [&](int64_t row) {
               return static_cast<Real>(row * factor) * scale >= static_cast<Real>(row);
             });
}

/// Whether the rows correspond: one length is a multiple of the other, and the scale says the same.
bool is_whole_factor(const Builder& builder, const Extent& extent, int count, Filter filter) {
  // The scales are the last arguments.
  const c10::IValue& scale = *(builder.arguments().end() - count + extent.index);
  const double ratio = static_cast<double>(extent.output) / static_cast<double>(extent.input);
  const bool is_double = builder.kernel().elements[0].dtype == at::kDouble;
  return std::max(extent.input, extent.output) % std::min(extent.input, extent.output) == 0 &&
         (scale.isNone() || scale.toDouble() == ratio) &&
         (!builder.flag("align_corners") || extent.input <= extent.output) &&
         rounds_alike<double>(extent, filter) &&
         ((is_double && filter != Filter::Nearest) || rounds_alike<float>(extent, filter));
}

/// A single row is repeated, whatever the filter.
void repeat_row(Builder& builder, const Extent& extent, int count) {
  const ir::Place place{builder.result_geometry(0).rank() - count + extent.index};
  if (extent.is_reverse) {
    builder.kernel().set_combiner(0, ir::Combiner::Sum);
  }
  builder.add_factor({.size = extent.output,
                      .operands = {extent.is_reverse ? place : ir::Place{}},
                      .results = {extent.is_reverse ? ir::Place{} : place}});
}

// With aligned corners the weights do not repeat, though each source is still within a row of where
// it would be. ATen interpolates a piece in the dimensions that are whole, and the others follow.

void call_aligned(const c10::OperatorHandle& op, Stack& stack) {
  std::vector<int64_t> sizes = stack[1].toIntVector();
  const auto to = pop_ranges(stack, sizes);
  const auto from = pop_ranges(stack, stack[0].toTensor().sizes().slice(2));
  for (size_t i = 0; i < from.size(); ++i) {
    sizes[i] = from[i].is_whole() ? sizes[i] : from[i].count;
  }
  stack[1] = sizes;
  op.callBoxed(stack);
  for (int64_t i = 0; i < std::ssize(from); ++i) {
    if (!from[i].is_whole()) {
      stack[0] = ops::stretch(stack[0].toTensor(), 2 + i, from[i], to[i]);
    }
  }
}

void call_aligned_backward(const c10::OperatorHandle& op, Stack& stack) {
  const std::vector<int64_t> input_size = stack[2].toIntVector();
  const auto to = pop_ranges(stack, stack[1].toIntVector());
  const auto from = pop_ranges(stack, at::IntArrayRef(input_size).slice(2));
  for (int64_t i = 0; i < std::ssize(from); ++i) {
    if (!from[i].is_whole()) {
      stack[0] = ops::stretch_backward(stack[0].toTensor(), 2 + i, from[i], to[i]);
    }
  }
  stack[1] = stack[0].toTensor().sizes().slice(2).vec();
  op.callBoxed(stack);
}

void aligns_corners(Builder& builder, int count) {
  Kernel& kernel = builder.kernel();
  const bool is_backward = builder.has("grad_output");
  kernel.implementation.substitute = is_backward ? call_aligned_backward : call_aligned;
  append_ranges(builder, count, is_backward ? -1 : 0);
  append_ranges(builder, count, is_backward ? 0 : -1);
  if (is_backward) {
    kernel.operands[0].workspace += 3 * builder.operand_geometry(0).bytes() / 2;
  } else {
    kernel.results[0].workspace += 3 * builder.result_geometry(0).bytes() / 2;
  }
}

Describe interpolation(int count, Filter filter, bool antialiases) {
  return [=](Builder& builder) {
    // The size of a piece decides which of ATen's loops runs. They may round other scales
    // differently, and so they may integers.
    const auto is_regular = [&](const Extent& extent) {
      const bool has_scale = !(builder.arguments().end() - count + extent.index)->isNone();
      return (extent.input == 1 && !has_scale) || is_whole_factor(builder, extent, count, filter);
    };
    const bool aligns = builder.flag("align_corners");
    if (!std::ranges::all_of(extents(builder, count), is_regular) ||
        (aligns && (filter != Filter::Linear || antialiases)) ||
        (filter != Filter::Nearest && !at::isFloatingType(builder.kernel().elements[0].dtype))) {
      return;
    }
    slide(builder, count, [&](const Extent& extent) -> std::optional<Reach> {
      if (extent.input == 1) {
        repeat_row(builder, extent, count);
        return std::nullopt;
      }
      const int64_t parts = std::min(extent.input, extent.output);
      // Antialiasing scales up the weights of a window that is cut short, and backward spreads
      // that.
      const int64_t halo =
          static_cast<int64_t>(filter) * (antialiases && extent.is_reverse ? 2 : 1);
      return Reach{extent.input / parts, extent.output / parts, halo};
    });
    if (aligns) {
      aligns_corners(builder, count);
    }
    if (builder.has("grad_output")) {
      builder.holds_size("output_size", "grad_output", 2);
    } else {
      builder.holds_shape("output_size");
    }
  };
}

void pixel_shuffle(Builder& builder) {
  slide(builder, 2, [](const Extent& extent) {
    const int64_t parts = std::min(extent.input, extent.output);
    return Reach{extent.input / parts, extent.output / parts};
  });
}

template <int kCount>
void add_pools(Table& table) {
  const std::string dims = std::to_string(kCount) + "d";
  for (const std::string suffix : {"", "_backward"}) {
    const std::string max = c10::str("max_pool", dims, "_with_indices", suffix);
    const std::string adaptive_max = c10::str("adaptive_max_pool", dims, suffix);
    const std::string average = c10::str("avg_pool", dims, suffix);
    const std::string adaptive_average = "_adaptive_" + average;
    table.slide({max.c_str()}, pool(kCount, /*averages=*/false));
    table.slide({average.c_str()}, pool(kCount, /*averages=*/true));
    table.slide({adaptive_max.c_str(), adaptive_average.c_str()}, adaptive_pool(kCount));
    if (!suffix.empty()) {
      table.extend({adaptive_max.c_str()}, global_max_pool_backward<kCount>);
    }
    table.extend({max.c_str(), adaptive_max.c_str()}, converts_indices<kCount>);
  }
}

}  // namespace

void add_sliding(Table& table) {
  const auto with_backward = [&](Table::Names names, const Describe& describe) {
    for (const char* name : names) {
      table.slide({name, (std::string(name) + "_backward").c_str()}, describe);
    }
  };
  with_backward({"convolution"}, sliding_convolution);
  table.extend({"convolution", "convolution_backward"}, allow_for_thin_pieces);
  add_pools<2>(table);
  add_pools<3>(table);
  table.slide({"constant_pad_nd"}, sliding_pad);
  table.slide({"slice_backward"}, sliding_slice_backward);
  with_backward({"reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "replication_pad1d",
                 "replication_pad2d", "replication_pad3d"},
                edge_pad);
  const auto interpolates = [&](Table::Names names, int count, Filter filter) {
    for (const char* name : names) {
      with_backward({name}, interpolation(count, filter, std::string_view(name).ends_with("_aa")));
    }
  };
  interpolates({"upsample_nearest1d", "_upsample_nearest_exact1d"}, 1, Filter::Nearest);
  interpolates({"upsample_nearest2d", "_upsample_nearest_exact2d"}, 2, Filter::Nearest);
  interpolates({"upsample_nearest3d", "_upsample_nearest_exact3d"}, 3, Filter::Nearest);
  interpolates({"upsample_linear1d"}, 1, Filter::Linear);
  interpolates({"upsample_bilinear2d", "_upsample_bilinear2d_aa"}, 2, Filter::Linear);
  interpolates({"upsample_trilinear3d"}, 3, Filter::Linear);
  interpolates({"upsample_bicubic2d", "_upsample_bicubic2d_aa"}, 2, Filter::Cubic);
  interpolates({"_upsample_lanczos2d_aa"}, 2, Filter::Lanczos);
  table.slide({"pixel_shuffle", "pixel_unshuffle"}, pixel_shuffle);
}

}  // namespace wholebatch::rules
