#include "rules/builder.h"

#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "aten/blas_workspace.h"

namespace wholebatch::rules {
namespace {

/// The labels of `.` count up from here, starting with its last dimension.
constexpr Builder::Label kFirstShared = 1000;

bool is_absent(const ir::Geometry& geometry) { return geometry.sizes == ir::Shape{0}; }

}  // namespace

Builder::Builder(const Call& call, Kernel& kernel)
    : Call(call),
      kernel_(&kernel),
      operands_(kernel.operands.size()),
      results_(kernel.results.size()) {}

std::vector<int32_t> Builder::operands(std::string_view name) const {
  const int32_t argument = index(name);
  TORCH_INTERNAL_ASSERT(argument >= 0, "wholebatch: ", op().schema(), " has no argument ", name);
  std::vector<int32_t> found;
  for (int32_t i = 0; i < std::ssize(kernel_->call.operand_positions); ++i) {
    if (kernel_->call.operand_positions[i].index == argument) {
      found.push_back(i);
    }
  }
  return found;
}

std::vector<int32_t> Builder::returned(size_t index) const {
  if (op().schema().returns().at(index).alias_info() != nullptr) {
    return {static_cast<int32_t>(index)};  // An in-place operator returns what it wrote.
  }
  std::vector<int32_t> found;
  for (int32_t i = 0; i < std::ssize(kernel_->call.return_positions); ++i) {
    if (std::cmp_equal(kernel_->call.return_positions[i].index, index)) {
      found.push_back(static_cast<int32_t>(kernel_->call.written.size()) + i);
    }
  }
  return found;
}

const ir::Geometry& Builder::operand_geometry(int32_t operand) const {
  return kernel_->call.operand_types.at(operand).geometry;
}

const ir::Geometry& Builder::result_geometry(int32_t result) const {
  return kernel_->results.at(result).geometry;
}

Builder::Labels Builder::parse_dims(std::string_view dims, int rank, bool broadcasts) {
  const int spare = std::max(0, rank - static_cast<int>(dims.size()) + 1);
  Labels labels;
  for (const char symbol : dims) {
    if (symbol == '.' || symbol == '*') {
      for (int left = spare; left > 0; --left) {
        labels.push_back(symbol == '.' ? kFirstShared + left : kWhole);
      }
    } else {
      labels.push_back(symbol == '_' ? kWhole : symbol);
    }
  }
  if (broadcasts && std::ssize(labels) > rank) {
    labels.erase(labels.begin(), labels.end() - rank);
  }
  return labels;
}

void Builder::pattern(const Pattern& pattern) {
  for (const auto& [name, dims, broadcasts] : pattern.operands) {
    for (const int32_t operand : operands(name)) {
      const int rank = operand_geometry(operand).rank();
      label_operand(operand, parse_dims(dims, rank, broadcasts), broadcasts);
    }
  }
  for (size_t index = 0; const auto& [dims, summed] : pattern.results) {
    for (const int32_t result : returned(index++)) {
      label_result(result, parse_dims(dims, result_geometry(result).rank(), false),
                   summed ? ir::Combiner::Sum : ir::Combiner::None);
    }
  }
}

void Builder::label_operand(int32_t operand, Labels labels, bool broadcasts) {
  if (!is_absent(operand_geometry(operand))) {
    mismatched_ |= std::ssize(labels) != operand_geometry(operand).rank();
    operands_[operand] = {std::move(labels), broadcasts};
  }
}

void Builder::label_result(int32_t result, Labels labels, ir::Combiner combiner) {
  if (is_absent(result_geometry(result))) {
    kernel_->set_combiner(result, ir::Combiner::Sum);
    return;
  }
  mismatched_ |= std::ssize(labels) != result_geometry(result).rank();
  results_[result] = {std::move(labels), false};
  kernel_->set_combiner(result, combiner);
}

void Builder::add_factor(ir::Factor factor) {
  if (factor.size > 1) {
    kernel_->rule.factors.push_back(std::move(factor));
  }
}

void Builder::pointwise() {
  kernel_->implementation.takes_any_strides = true;
  for (int32_t i = 0; i < std::ssize(operands_); ++i) {
    label_operand(i, parse_dims(".", operand_geometry(i).rank(), true), true);
  }
  for (int32_t i = 0; i < std::ssize(results_); ++i) {
    label_result(i, parse_dims(".", result_geometry(i).rank(), false));
  }
}

void Builder::share_all_but(const std::vector<int64_t>& dims,
                            std::initializer_list<std::string_view> names) {
  const Labels labels = labels_except(result_geometry(0).rank(), dims);
  for (const std::string_view name : names) {
    if (index(name) >= 0) {
      for (const int32_t operand : operands(name)) {
        label_operand(operand, labels);
      }
    }
  }
  for (int32_t i = 0; i < std::ssize(results_); ++i) {
    label_result(i, labels);
  }
}

void Builder::shape_only(std::string_view name) {
  for (const int32_t operand : operands(name)) {
    kernel_->operands[operand].shape_only = true;
    kernel_->operands[operand].reusable = false;
  }
}

void Builder::holds_shape(std::string_view name) {
  kernel_->slicing.size_arguments.push_back({index(name)});
}

void Builder::holds_size(std::string_view name, std::string_view operand_name, int32_t dim) {
  kernel_->slicing.size_arguments.push_back({index(name), operand(operand_name), dim});
}

int32_t Builder::append_argument(int64_t value) {
  kernel_->call.arguments.emplace_back(value);
  return static_cast<int32_t>(kernel_->call.arguments.size()) - 1;
}

void Builder::makes_temporaries(std::string_view name, int count) {
  const auto& [geometry, element] = kernel_->call.operand_types[operand(name)];
  const at::ScalarType wide = partial_dtype(element.dtype);
  count += wide != element.dtype && element.device.is_cpu() ? 1 : 0;
  kernel_->operands[operand(name)].workspace +=
      count * geometry.numel() * static_cast<int64_t>(c10::elementSize(wide));
}

void Builder::copies_to_contiguous() {
  for (int32_t i = 0; i < std::ssize(operands_); ++i) {
    if (!operand_geometry(i).is_contiguous() && !kernel_->operands[i].shape_only) {
      kernel_->operands[i].workspace += operand_geometry(i).bytes();
    }
  }
}

void Builder::copies_to_dtype(at::ScalarType dtype) {
  for (int32_t i = 0; i < std::ssize(operands_); ++i) {
    const Element& element = kernel_->call.operand_types[i].element;
    if (element.dtype != dtype && element.device.is_cpu()) {
      kernel_->operands[i].workspace +=
          operand_geometry(i).numel() * static_cast<int64_t>(c10::elementSize(dtype));
    }
  }
}

std::optional<ir::Factor> Builder::factor_of(Label label) const {
  ir::Factor factor{-1, std::vector<ir::Place>(operands_.size()),
                    std::vector<ir::Place>(results_.size())};
  const auto place = [&](const Labelled& tensor, const ir::Shape& sizes, ir::Place& found) {
    for (int32_t dim = 0; dim < std::ssize(tensor.labels); ++dim) {
      if (tensor.labels[dim] != label || (tensor.broadcasts && sizes[dim] == 1)) {
        continue;
      }
      if (found || (factor.size >= 0 && factor.size != sizes[dim])) {
        return false;
      }
      factor.size = sizes[dim];
      found = {dim, 1};
    }
    return true;
  };
  for (int32_t i = 0; i < std::ssize(operands_); ++i) {
    if (!place(operands_[i], operand_geometry(i).sizes, factor.operands[i])) {
      return std::nullopt;
    }
  }
  for (int32_t i = 0; i < std::ssize(results_); ++i) {
    if (!place(results_[i], result_geometry(i).sizes, factor.results[i]) ||
        (!factor.results[i] && kernel_->rule.combiners[i] == ir::Combiner::None)) {
      return std::nullopt;
    }
  }
  return factor;
}

// See Note [Wide partials].
void Builder::allow_for_widening() {
  const auto is_narrow = [&](size_t result) {
    const at::ScalarType dtype = kernel_->elements[result].dtype;
    return partial_dtype(dtype) != dtype &&
           total_dtype(dtype, kernel_->rule.combiners[result]) != dtype &&
           !is_absent(kernel_->results[result].geometry);
  };
  bool& can_widen = kernel_->slicing.can_widen;
  can_widen =
      can_widen && std::ranges::any_of(std::views::iota(size_t{0}, results_.size()), is_narrow);
  const bool converts = kernel_->implementation.call_wide == nullptr;
  for (int32_t i = 0; i < std::ssize(operands_) && can_widen; ++i) {
    const auto& [geometry, element] = kernel_->call.operand_types[i];
    const at::ScalarType wide = partial_dtype(element.dtype);
    // The kernel's own workspace doubles too.
    if (wide != element.dtype && converts) {
      kernel_->operands[i].partial_workspace +=
          geometry.numel() * static_cast<int64_t>(c10::elementSize(wide)) +
          kernel_->operands[i].workspace;
    }
  }
}

void Builder::mark_ordered() {
  for (ir::Factor& factor : kernel_->rule.factors) {
    for (const Slicing::StartArgument start : kernel_->slicing.start_arguments) {
      const ir::Place place =
          start.operand < 0 ? factor.results[0] : factor.operands[start.operand];
      factor.is_ordered |= place.dim == start.dim;
    }
  }
}

void Builder::finish() {
  allow_for_widening();
  if (kernel_->flops > 0) {
    kernel_->fixed_workspace += blas_workspace(kernel_->elements.at(0).device);
  }
  if (mismatched_) {
    kernel_->rule.factors.clear();
    return;
  }
  std::set<Label> seen{kWhole};
  for (const auto* tensors : {&results_, &operands_}) {
    for (const Labelled& tensor : *tensors) {
      for (const Label label : tensor.labels) {
        if (auto factor = seen.insert(label).second ? factor_of(label) : std::nullopt) {
          if (looks_up_ && !factor->operands[0]) {
            factor->side = ir::Factor::Side::Entries;
          }
          add_factor(std::move(*factor));
        }
      }
    }
  }
  mark_ordered();
}

Builder::Labels labels_except(int64_t rank, const std::vector<int64_t>& dims) {
  Builder::Labels labels(rank);
  std::iota(labels.begin(), labels.end(), 0);
  for (const int64_t dim : dims) {
    labels.at(dim) = Builder::kWhole;
  }
  return labels;
}

}  // namespace wholebatch::rules
