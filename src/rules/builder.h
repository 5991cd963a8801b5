#pragma once

// How a rule is written: by a pattern (see pattern.h), or by the labels that a pattern stands for.
//
//   builder.pattern("self:mk mat2:kn -> +mn");

#include <string_view>
#include <vector>

#include "aten/kernel.h"
#include "rules/call.h"
#include "rules/pattern.h"

namespace wholebatch::rules {

class Builder : public Call {
 public:
  using Label = int32_t;
  using Labels = std::vector<Label>;
  static constexpr Label kWhole = -1;

  /// `kernel` has its operands and results. The call's tensors may have no data.
  Builder(const Call& call, Kernel& kernel);

  Kernel& kernel() const { return *kernel_; }
  /// The operands behind an argument: none, one, or the members of a list.
  std::vector<int32_t> operands(std::string_view name) const;
  int32_t operand(std::string_view name) const { return operands(name).at(0); }
  /// The results behind the schema's `index`th return, likewise.
  std::vector<int32_t> returned(size_t index) const;
  const ir::Geometry& operand_geometry(int32_t operand) const;
  const ir::Geometry& result_geometry(int32_t result) const;

  void pattern(const Pattern& pattern);
  void pattern(std::string_view text) { pattern(Pattern::parse(text)); }
  /// A tensor of the shape [0] stands for one that is absent, and takes no labels.
  void label_operand(int32_t operand, Labels labels, bool broadcasts = false);
  void label_result(int32_t result, Labels labels, ir::Combiner combiner = ir::Combiner::None);
  const Labels& operand_labels(int32_t operand) const { return operands_.at(operand).labels; }
  /// Adds a factor that labels cannot express. Its places are taken on trust.
  void add_factor(ir::Factor factor);

  /// The first operand is the table of a lookup, so the factors that it lacks are the entries. See
  /// Note [Lookups].
  void looks_up() { looks_up_ = true; }

  /// All tensors broadcast against each other, element by element.
  void pointwise();
  /// The named operands and all results have equal dimensions, apart from `dims`.
  void share_all_but(const std::vector<int64_t>& dims,
                     std::initializer_list<std::string_view> names);

  void shape_only(std::string_view name);
  /// The argument is the shape of the first result, or one size of an operand.
  void holds_shape(std::string_view name);
  void holds_size(std::string_view name, std::string_view operand_name, int32_t dim);
  /// The argument moves with the start of a piece, and so the factor in that dimension is ordered.
  void holds_start(Slicing::StartArgument start) {
    kernel_->slicing.start_arguments.push_back(start);
  }
  /// Adds an integer after the schema's arguments, and returns its place.
  int32_t append_argument(int64_t value);
  /// Allows for `count` tensors of the operand's size in at least single precision, and for the
  /// CPU's conversion of it.
  void makes_temporaries(std::string_view name, int count);
  /// Allows for the kernel's contiguous copies of those operands that are not.
  void copies_to_contiguous();
  /// Allows for the CPU's copies of those operands that have another dtype than the result.
  void copies_to_dtype(at::ScalarType dtype);

  /// Writes the rule into the kernel.
  void finish();

 private:
  struct Labelled {
    Labels labels;
    bool broadcasts = false;
  };

  Labels parse_dims(std::string_view dims, int rank, bool broadcasts);
  std::optional<ir::Factor> factor_of(Label label) const;
  void allow_for_widening();
  void mark_ordered();

  Kernel* kernel_;
  std::vector<Labelled> operands_;
  std::vector<Labelled> results_;
  /// A tensor had another rank than its pattern, so the rule does not describe this call.
  bool mismatched_ = false;
  bool looks_up_ = false;
};

/// The labels 0, 1, ... for `rank` dimensions, with kWhole at `dims`.
Builder::Labels labels_except(int64_t rank, const std::vector<int64_t>& dims = {});

}  // namespace wholebatch::rules
