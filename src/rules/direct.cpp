// The calls that the engine runs by loops of its own. See Note [Direct kernels]. Whatever is out of
// the ordinary is left to ATen, which also says what is wrong with it.

#include "kernels/direct.h"

#include <ATen/ops/max_pool2d_with_indices.h>

#include "rules/direct_convolution.h"
#include "rules/reach.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;
using ops::Softmax;

/// Whether the operands and the first result are plain arrays of one real type on the CPU.
bool is_ordinary(const Kernel& kernel) {
  const Element& element = kernel.elements[0];
  return kernel.call.written.empty() && has_loops(element) &&
         kernel.results[0].geometry.numel() > 0 &&
         std::ranges::all_of(kernel.call.operand_types,
                             [&](const TensorType& type) { return type.element == element; });
}

bool is_contiguous(const Kernel& kernel) {
  return kernel.results[0].geometry.is_contiguous() &&
         std::ranges::all_of(kernel.call.operand_types,
                             [](const TensorType& type) { return type.geometry.is_contiguous(); });
}

void direct_product(Builder& builder) {
  Kernel& kernel = builder.kernel();
  if (kernel.operands.size() == 2) {
    kernel.implementation.direct = [](const Stack& arguments, at::TensorList results) {
      ops::product(results[0], {}, arguments[0].toTensor(), arguments[1].toTensor());
    };
  } else if (builder["alpha"].toScalar().equal(1) && builder["beta"].toScalar().equal(1)) {
    kernel.implementation.direct = [](const Stack& arguments, at::TensorList results) {
      ops::product(results[0], arguments[0].toTensor(), arguments[1].toTensor(),
                   arguments[2].toTensor());
    };
  }
  if (kernel.implementation.accumulate != nullptr) {
    kernel.implementation.accumulate = [](const Tensor& total, const Stack& arguments) {
      ops::product(total, total, arguments[0].toTensor(), arguments[1].toTensor());
    };
  }
}

/// A sum over leading dimensions is added to its total with no result in between.
void direct_sum(Builder& builder) {
  constexpr int64_t kFewestColumns = 8;  // With fewer, the loops have no vector to fill.
  const std::vector<int64_t> dims = builder.dims("dim", builder.operand_geometry(0).rank());
  if (is_contiguous(builder.kernel()) && builder.result_geometry(0).numel() >= kFewestColumns &&
      std::ranges::max(dims) + 1 == std::ssize(dims)) {
    builder.kernel().implementation.accumulate = [](const Tensor& total, const Stack& arguments) {
      ops::add_rows(total, arguments[0].toTensor().contiguous());
    };
  }
}

/// Attaches a kernel that works along the last dimension, and may write over any operand.
Describe along_rows(Implementation::Direct direct) {
  return [direct](Builder& builder) {
    Kernel& kernel = builder.kernel();
    const ir::Geometry& result = builder.result_geometry(0);
    const auto is_like_result = [&](const TensorType& type) {
      return type.geometry.sizes == result.sizes;
    };
    if (result.rank() == 0 || builder.dims("dim", result.rank())[0] != result.rank() - 1 ||
        builder.flag("half_to_float") || !is_contiguous(kernel) ||
        !std::ranges::all_of(kernel.call.operand_types, is_like_result)) {
      return;
    }
    kernel.implementation.direct = direct;
    kernel.results[0].workspace = 0;
    std::ranges::fill(kernel.operands, Kernel::Operand{.reusable = true});
  };
}

template <Softmax kKind>
void direct_softmax(const Stack& arguments, at::TensorList results) {
  ops::softmax(results[0], arguments[0].toTensor().contiguous(), kKind);
}

template <Softmax kKind>
void direct_softmax_backward(const Stack& arguments, at::TensorList results) {
  ops::softmax_backward(results[0], arguments[0].toTensor().contiguous(),
                        arguments[1].toTensor().contiguous(), kKind);
}

/// From the arguments of `max_pool2d_with_indices`, whose lists may be short.
ops::Window window_of(const Stack& arguments, size_t dim) {
  const auto item = [&](size_t argument, int64_t otherwise) {
    const auto list = arguments[argument].toListRef();
    return list.empty() ? otherwise : list[std::min(dim, list.size() - 1)].toInt();
  };
  const int64_t size = item(1, 1);
  return {size, item(2, size), item(3, 0)};
}

void max_pool(Builder& builder) {
  // The loops list the places that a plane's windows read, and need one in each window.
  constexpr int64_t kMostTaps = 1 << 18;
  const ir::Shape& sizes = builder.result_geometry(0).sizes;
  const ir::Shape& input = builder.operand_geometry(0).sizes;
  const ops::Window rows = window_of(builder.arguments(), 0);
  const ops::Window columns = window_of(builder.arguments(), 1);
  if (is_contiguous(builder.kernel()) && std::ranges::max(builder["dilation"].toIntVector()) == 1 &&
      sizes.back() * sizes[sizes.size() - 2] * rows.size * columns.size <= kMostTaps &&
      input.back() * input[input.size() - 2] <= INT32_MAX) {
    builder.kernel().implementation.direct = [](const Stack& arguments, at::TensorList results) {
      if (!results[0].is_contiguous() ||
          !results[1].is_contiguous()) {  // See Note [Channels last].
        Tensor values = results[0];
        Tensor indices = results[1];
        at::max_pool2d_with_indices_out(values, indices, arguments[0].toTensor(),
                                        arguments[1].toIntVector(), arguments[2].toIntVector(),
                                        arguments[3].toIntVector(), 1, arguments[5].toBool());
        return;
      }
      ops::max_pool(results[0], results[1], arguments[0].toTensor().contiguous(),
                    window_of(arguments, 0), window_of(arguments, 1));
      const at::IntArrayRef sizes = arguments[0].toTensor().sizes();
      ops::out_of_piece(results[1], last_ranges(arguments, sizes.slice(sizes.size() - 2)));
    };
  }
}

}  // namespace

bool has_loops(const Element& element) {
  return element == Element{at::kFloat} || element == Element{at::kDouble};
}

void add_direct(Table& table) {
  const auto also = [&](Table::Names names, const Describe& attach) {
    table.extend(names, [attach](Builder& builder) {
      if (is_ordinary(builder.kernel())) {
        attach(builder);
      }
    });
  };
  also({"mm.", "addmm.", "bmm.", "baddbmm."}, direct_product);
  also({"convolution"}, direct_convolution);
  also({"convolution_backward"}, direct_convolution_backward);
  also({"sum"}, direct_sum);
  also({"_softmax"}, along_rows(direct_softmax<Softmax::Plain>));
  also({"_safe_softmax"}, along_rows(direct_softmax<Softmax::Safe>));
  also({"_log_softmax"}, along_rows(direct_softmax<Softmax::Log>));
  also({"_softmax_backward_data"}, along_rows(direct_softmax_backward<Softmax::Plain>));
  also({"_log_softmax_backward_data"}, along_rows(direct_softmax_backward<Softmax::Log>));
  also({"max_pool2d_with_indices"}, max_pool);
}

}  // namespace wholebatch::rules
