// How the elements of each result come from those of the operands. See Note [Ties].

#include <cmath>
#include <set>

#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using Relation = ir::Signature::Relation;

Relation relation_of(const Call& call, std::string_view name) {
  static const std::set<std::string_view> kSelections{
      "amax",      "amin",         "aminmax",        "max",           "min",  "median",
      "nanmedian", "mode",         "sort",           "kthvalue",      "topk", "cummax",
      "cummin",    "index_reduce", "scatter_reduce", "segment_reduce"};
  // The last five jump, or give NaN, when their operand crosses a whole number or zero.
  static const std::set<std::string_view> kComparisons{"eq",   "ne",    "ge",  "gt",   "le",  "lt",
                                                       "ceil", "floor", "sgn", "sign", "sqrt"};
  static const std::set<std::string_view> kMoves{"_to_copy", "cat",    "clone", "copy",
                                                 "flip",     "gather", "index", "index_select",
                                                 "repeat",   "roll",   "stack"};
  if (name == "linalg_vector_norm" || name == "norm" || name == "_cdist_forward") {
    const char* order = call.has("ord") ? "ord" : "p";
    return call.has(order) && std::isinf(call.number(order)) ? Relation::Selects : Relation::Mixes;
  }
  if (kSelections.contains(name)) {
    return Relation::Selects;
  }
  if (kComparisons.contains(name)) {
    return Relation::Compares;
  }
  const bool follows = kMoves.contains(name) || call.op().hasTag(at::Tag::pointwise);
  return follows ? Relation::Follows : Relation::Mixes;
}

}  // namespace

void mark_ties(const Call& call, Kernel& kernel) {
  const auto is_real = [](const TensorType& type) {
    return at::isFloatingType(type.element.dtype);
  };
  std::string_view name = kernel.name;
  if (!name.starts_with("aten::") || std::ranges::none_of(kernel.call.operand_types, is_real)) {
    return;
  }
  name.remove_prefix(std::size("aten::") - 1);
  name.remove_suffix(name.ends_with('_') ? 1 : 0);
  const Relation relation = relation_of(call, name);
  for (size_t result = 0; result < kernel.results.size(); ++result) {
    // Indices and masks are not rounded.
    if (relation == Relation::Compares || is_real(kernel.result_type(result))) {
      kernel.results[result].relation = relation;
    }
  }
}

}  // namespace wholebatch::rules
