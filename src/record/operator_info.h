#pragma once

#include <optional>
#include <string>
#include <vector>

#include "aten/kernel.h"
#include "rules/custom.h"

namespace wholebatch::record {

/// How the recorder treats an operator, whatever its arguments.
struct OperatorInfo {
  enum class Role : uint8_t {
    Compute,    ///< Can be recorded.
    Composite,  ///< Is taken apart into other operators.
    View,       ///< Returns aliases, and touches no data.
    Query,      ///< Answers from shapes and pointers alone.
    Metadata,   ///< Changes a tensor's shape or storage in place.
    Out,        ///< The `out=` form of `functional`.
    Read,       ///< Must see data now: it returns a number, or writes more than it admits.
    Foreign,  ///< From outside ATen and with no rule, so it may do anything. It runs once, at once.
  };

  Role role = Role::Compute;
  std::string name;
  const rules::Entry* entry = nullptr;
  /// What holds `entry`, if that is a user's.
  std::shared_ptr<const rules::CustomRule> custom;
  std::optional<c10::OperatorHandle> functional;
  /// For each argument, whether the operator writes to it.
  std::vector<bool> writes;
  bool is_seeded = false;
  /// The shape of its result can depend on data.
  bool is_dynamic = false;
  /// An error of its meta kernel is a fault of the call. Others may fail for want of data.
  bool checks_shapes = false;
  /// Autograd leaves it to the kernel to count the writes, and a recorded kernel runs too late.
  bool counts_own_writes = false;

  /// Whether this call draws random numbers. Attention without dropout does not.
  bool draws(const rules::Call& call) const;
};

/// Cached for ATen and for our own operators. Others can be unregistered, so they are not.
std::shared_ptr<const OperatorInfo> operator_info(const c10::OperatorHandle& op);

}  // namespace wholebatch::record
