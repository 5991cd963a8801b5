// Which results have ties. See Note [Ties].

#include <cmath>
#include <set>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

/// Whether the call selects among its operands' elements, or compares those of two operands.
bool selects_or_compares(const Call& call, std::string_view name, int64_t real_operands) {
  static const std::set<std::string_view> kSelections{
      "amax",      "amin",         "aminmax",        "max",           "min",  "median",
      "nanmedian", "mode",         "sort",           "kthvalue",      "topk", "cummax",
      "cummin",    "index_reduce", "scatter_reduce", "segment_reduce"};
  static const std::set<std::string_view> kComparisons{"eq", "ne", "ge", "gt", "le", "lt"};
  if (name == "linalg_vector_norm" || name == "norm" || name == "_cdist_forward") {
    const char* order = call.has("ord") ? "ord" : "p";
    return call.has(order) && std::isinf(call.number(order));
  }
  return real_operands > 0 &&
         (kSelections.contains(name) || (real_operands > 1 && kComparisons.contains(name)));
}

}  // namespace

void mark_ties(const Call& call, Kernel& kernel) {
  std::string_view name = kernel.name;
  if (!name.starts_with("aten::")) {
    return;
  }
  name.remove_prefix(std::size("aten::") - 1);
  name.remove_suffix(name.ends_with('_') ? 1 : 0);
  const auto is_real = [](const TensorType& type) {
    return at::isFloatingType(type.element.dtype);
  };
  if (selects_or_compares(call, name, std::ranges::count_if(kernel.call.operand_types, is_real))) {
    for (size_t result = 0; result < kernel.results.size(); ++result) {
      kernel.results[result].has_ties = kernel.elements[result].dtype != at::kLong;  // Indices.
    }
  }
}

}  // namespace wholebatch::rules
