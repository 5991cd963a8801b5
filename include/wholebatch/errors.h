#pragma once

// Bad arguments throw std::invalid_argument, and other misuse std::runtime_error.

#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

#include "wholebatch/export.h"

namespace wholebatch {

/// The step cannot run inside its budget. Thrown before the memory is taken.
class WHOLEBATCH_API BudgetError : public std::runtime_error {
 public:
  BudgetError(const std::string& message, int64_t needed_bytes, int64_t budget_bytes)
      : std::runtime_error(message), needed_bytes_(needed_bytes), budget_bytes_(budget_bytes) {}

  /// The least budget that is known to be needed.
  int64_t needed_bytes() const { return needed_bytes_; }
  int64_t budget_bytes() const { return budget_bytes_; }

 private:
  int64_t needed_bytes_;
  int64_t budget_bytes_;
};

/// The spill folder cannot be written or read.
class WHOLEBATCH_API SpillError : public std::system_error {
 public:
  using std::system_error::system_error;
};

}  // namespace wholebatch
