#include "record/miniature.h"

#include <map>
#include <numeric>

#include "aten/internals.h"
#include "aten/storage.h"
#include "record/infer.h"

namespace wholebatch::record {
namespace {

/// With fewer, a dimension would broadcast and its stride would mean nothing.
constexpr int64_t kSmall = 2;

/// The operands' dimensions that have one label in the rule, and so must shrink together.
struct Axis {
  struct Member {
    int32_t operand;
    int32_t dim;
  };

  int64_t size = 0;
  std::vector<Member> members;
};

/// Other sizes, with the dimensions in the same order in memory. Those that are expanded stay so.
ir::Geometry resized(ir::Geometry geometry, ir::Shape sizes) {
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  // The windows of `unfold` have equal strides, which this orders as TensorIterator does.
  std::ranges::sort(order, {}, [&](int dim) {
    return std::tuple(geometry.strides[dim], geometry.sizes[dim], -dim);
  });
  for (int64_t stride = 1; const int dim : order) {
    if (geometry.strides[dim] != 0) {
      geometry.strides[dim] = stride;
      stride *= std::max<int64_t>(sizes[dim], 1);
    }
  }
  geometry.sizes = std::move(sizes);
  geometry.offset = 0;
  return geometry;
}

/// Makes `kernel` that of the call if it were to return `returns`, less its rule.
void outline(Kernel& kernel, const rules::Call& call, const OperatorInfo& info,
             const Stack& returns) {
  take_arguments(kernel, call, info);
  TORCH_CHECK_NOT_IMPLEMENTED(take_returns(kernel, call.op().schema(), returns,
                                           kernel.call.operand_types[0].element.device),
                              "the results are not dense");
}

bool has_data(const at::Tensor& tensor) {
  return !is_locked(id_of(tensor.storage())) && !tensor.is_meta();
}

/// Whether some dimension lies inside one that comes after it.
bool is_permuted(const TensorType& type) {
  int64_t outer = INT64_MAX;
  for (int dim = 0; dim < type.geometry.rank(); ++dim) {
    const int64_t stride = type.geometry.strides[dim];
    if (type.geometry.sizes[dim] > 1 && stride > 0 && stride > std::exchange(outer, stride)) {
      return true;
    }
  }
  return false;
}

/// Reductions, products and `cat` read any strides too.
bool is_elementwise(const Kernel& kernel, const rules::Call& call) {
  return kernel.implementation.method == Implementation::Method::Call &&
         kernel.implementation.takes_any_strides && kernel.flops == 0 && call.index("dim") < 0 &&
         !kernel.results.empty() && kernel.results[0].geometry.rank() > 1;
}

class Miniature {
 public:
  /// How a rule labels the operands depends on the results at most through their rank, so the first
  /// operand stands in for each of those.
  Miniature(const rules::Call& call, const OperatorInfo& info) : call_(call), info_(info) {
    const at::Tensor first = tensor_at(call.arguments(), tensor_positions(call.arguments()).at(0));
    Stack returns;
    for (const c10::Argument& result : call.op().schema().returns()) {
      returns.push_back(result.type() == c10::TensorType::get() ? first : c10::IValue());
    }
    outline(whole_, call, info, returns);
    rules::Builder builder(call, whole_);
    info.entry->describe(builder);
    find_axes(builder);
  }

  Stack returns() {
    // A label need not be a factor: `kthvalue` labels the dimension in which it counts to k.
    // Each round that fails leaves fewer axes, and with none the call is the user's own.
    while (true) {
      try {
        if (std::optional<Stack> returns = attempt()) {
          return std::move(*returns);
        }
      } catch (const c10::Error&) {
        if (axes_.size() <= 1) {
          throw;
        }
        axes_ = {std::ranges::max(axes_, {}, &Axis::size)};
      }
    }
  }

 private:
  void find_axes(const rules::Builder& builder) {
    constexpr int64_t kUnequal = -1;
    std::map<rules::Builder::Label, Axis> labelled;
    for (int32_t operand = 0; operand < std::ssize(whole_.operands); ++operand) {
      const ir::Shape& sizes = builder.operand_geometry(operand).sizes;
      const rules::Builder::Labels& labels = builder.operand_labels(operand);
      for (int32_t dim = 0; labels.size() == sizes.size() && dim < std::ssize(sizes); ++dim) {
        if (labels[dim] != rules::Builder::kWhole && sizes[dim] != 1) {
          Axis& axis = labelled[labels[dim]];
          axis.size = axis.members.empty() || axis.size == sizes[dim] ? sizes[dim] : kUnequal;
          axis.members.push_back({operand, dim});
        }
      }
    }
    // The real kernel cannot take such a piece by itself, as with some of the classes of a loss.
    const auto needs_start = [&](Axis::Member member) {
      return std::ranges::any_of(whole_.slicing.start_arguments, [&](Slicing::StartArgument start) {
        return start.operand == member.operand && start.dim == member.dim;
      });
    };
    for (auto& [label, axis] : labelled) {
      if (axis.size > kSmall && std::ranges::none_of(axis.members, needs_start)) {
        axes_.push_back(std::move(axis));
      }
    }
  }

  /// Ones, which nothing refuses, except that indices are zeros. A weight serves as it is.
  at::Tensor stand_in(int32_t operand, ir::Shape sizes) const {
    const Position position = whole_.call.operand_positions[operand];
    at::Tensor given = tensor_at(call_.arguments(), position);
    if (given.is_floating_point() && given.sizes() == at::IntArrayRef(sizes) &&
        !info_.writes[position.index] && has_data(given)) {
      return given;
    }
    TensorType type = whole_.call.operand_types[operand];
    if (type.element.device.is_meta()) {
      type.element.device = at::kCPU;
    }
    const bool may_be_index = at::isIntegralType(type.element.dtype, /*includeBool=*/false) &&
                              !whole_.implementation.takes_any_strides;
    return allocate(resized(type.geometry, std::move(sizes)), type.element)
        .fill_(may_be_index ? 0 : 1);
  }

  Stack small_arguments() const {
    std::vector<ir::Shape> sizes;
    sizes.reserve(whole_.call.operand_types.size());
    for (const TensorType& type : whole_.call.operand_types) {
      sizes.push_back(type.geometry.sizes);
    }
    for (const Axis& axis : axes_) {
      for (const auto [operand, dim] : axis.members) {
        sizes[operand][dim] = kSmall;
      }
    }
    Stack arguments = call_.arguments();
    unshare_lists(arguments);
    for (const Slicing::SizeArgument size : whole_.slicing.size_arguments) {
      if (size.operand >= 0) {
        arguments[size.index] = sizes[size.operand][size.dim];
        continue;
      }
      // Pooling names only its sizes in space, which do not shrink.
      TORCH_CHECK_NOT_IMPLEMENTED(
          info_.entry->slides && arguments[size.index].toListRef().size() < sizes[0].size(),
          "the call names the shape of its result");
    }
    for (int32_t operand = 0; operand < std::ssize(sizes); ++operand) {
      set_tensor_at(arguments, whole_.call.operand_positions[operand],
                    stand_in(operand, std::move(sizes[operand])));
    }
    return arguments;
  }

  /// Gives nothing, and drops them, if some axes turn out to be no factors.
  std::optional<Stack> attempt() {
    const Stack arguments = small_arguments();
    const rules::Call call(call_.op(), arguments);
    Stack returns = arguments;
    call.op().callBoxed(returns);
    if (info_.entry->fix_returns) {
      info_.entry->fix_returns(call, whole_.call.operand_types[0].element.device, returns);
    }
    Kernel small;
    outline(small, call, info_, returns);
    rules::Builder builder(call, small);
    info_.entry->describe(builder);
    builder.finish();

    const std::vector<ir::Factor>& factors = small.rule.factors;
    const auto factor_of = [&](const Axis& axis) {
      const Axis::Member member = axis.members[0];
      return std::ranges::find(factors, member.dim, [&](const ir::Factor& factor) {
        return factor.operands[member.operand].dim;
      });
    };
    if (std::erase_if(axes_, [&](const Axis& axis) { return factor_of(axis) == factors.end(); })) {
      return std::nullopt;
    }
    unshare_lists(returns);
    for (size_t result = small.call.written.size();
         const Position position : small.call.return_positions) {
      ir::Shape sizes = small.results[result].geometry.sizes;
      for (const Axis& axis : axes_) {
        if (const ir::Place place = factor_of(axis)->results[result]) {
          sizes[place.dim] = sizes[place.dim] / kSmall * axis.size;
        }
      }
      set_tensor_at(returns, position,
                    meta_like({resized(small.results[result].geometry, std::move(sizes)),
                               small.elements[result]}));
      ++result;
    }
    return returns;
  }

  rules::Call call_;
  const OperatorInfo& info_;
  Kernel whole_;
  std::vector<Axis> axes_;
};

}  // namespace

bool can_try_miniature(const rules::Call& call, const OperatorInfo& info) {
  return info.entry->describe && !info.custom && !info.is_dynamic &&
         !has_kernel(call.op(), at::kMeta) && !tensor_positions(call.arguments()).empty();
}

Stack returns_by_miniature(const rules::Call& call, const OperatorInfo& info) {
  return Miniature(call, info).returns();
}

std::optional<Stack> corrected_returns(const Kernel& kernel, const rules::Call& call,
                                       const OperatorInfo& info) {
  if (!is_elementwise(kernel, call) || !kernel.call.written.empty() || info.custom ||
      std::ranges::none_of(kernel.call.operand_types, is_permuted)) {
    return std::nullopt;
  }
  Stack returns;
  try {
    const KernelScope scope;
    returns = returns_by_miniature(call, info);
  } catch (const c10::Error&) {
    return std::nullopt;  // The kernel will say what is wrong when it runs.
  }
  const ir::Geometry real = geometry_of(tensor_at(returns, kernel.call.return_positions.at(0)));
  const ir::Geometry& inferred = kernel.results[0].geometry;
  const bool differs = real.sizes == inferred.sizes && !real.same_arrangement(inferred);
  return differs ? std::optional(std::move(returns)) : std::nullopt;
}

}  // namespace wholebatch::record
