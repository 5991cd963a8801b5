#pragma once

// The rules that users give their own operators.

#include <memory>
#include <optional>
#include <string_view>

#include "rules/table.h"

namespace wholebatch::rules {

struct CustomRule {
  /// Never shared by two rules of a process, so it can key a cache.
  int64_t id = 0;
  Entry entry;
  /// Expires when the operator is unregistered, after which its handle dangles.
  std::weak_ptr<const void> definition;
};

/// Replaces the operator's rule, or with no pattern removes it. A rule ends with its operator's
/// definition, since a new one may compute something else. Throws `std::invalid_argument`.
void set_custom_rule(const c10::OperatorHandle& op, std::optional<std::string_view> pattern);

/// Null if the operator has none.
std::shared_ptr<const CustomRule> custom_rule(const c10::OperatorHandle& op);

/// For the default overloads of that library. A user's own rule takes precedence.
std::optional<Entry> rule_of_bitsandbytes(std::string_view name);

}  // namespace wholebatch::rules
