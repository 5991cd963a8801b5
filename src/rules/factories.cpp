// Operators that make a tensor from its shape alone. They read no data, so they can be made in
// whatever micro-batches their consumers want.

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

/// With no `value`, the result is the call's own Scalar, or uninitialised if it has none.
Describe fill(const std::optional<at::Scalar>& value, bool follows_operand) {
  return [=](Builder& builder) {
    Kernel& kernel = builder.kernel();
    kernel.implementation.method = Implementation::Method::Fill;
    kernel.implementation.fill = value;
    if (follows_operand) {
      builder.pointwise();
    } else {
      builder.label_result(0, labels_except(builder.result_geometry(0).rank()));
    }
    if (!kernel.operands.empty()) {
      builder.shape_only("self");
    }
  };
}

void fill_from_tensor(Builder& builder) {
  builder.pointwise();
  builder.shape_only("self");
}

void eye(Builder& builder) {
  builder.pattern("-> rc");
  const int32_t offset = builder.append_argument(0);
  builder.holds_start({.index = offset, .dim = 0});
  builder.holds_start({.index = offset, .dim = 1, .sign = -1});
  builder.kernel().implementation.direct = [](const Stack& arguments, at::TensorList results) {
    results[0].zero_().diagonal(arguments.back().toInt()).fill_(1);
  };
}

}  // namespace

void add_factories(Table& table) {
  const auto add = [&](Table::Names names, const std::optional<at::Scalar>& value, bool follows) {
    for (const char* name : names) {
      table[name] = {.describe = fill(value, follows), .scalars_are_data = true};
    }
  };
  add({"empty", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}, {}, false);
  add({"full", "new_full"}, {}, false);
  add({"zeros", "new_zeros"}, 0, false);
  add({"ones", "new_ones"}, 1, false);
  add({"empty_like", "full_like", "fill.Scalar"}, {}, true);
  add({"zeros_like", "zero"}, 0, true);
  add({"ones_like"}, 1, true);
  table.rule({"eye.", "eye.m"}, eye);
  table.rule({"fill_.Tensor"}, fill_from_tensor);
  table.lower({"fill.Tensor"}, decompose);
}

}  // namespace wholebatch::rules
