#pragma once

// Records what a kernel expands to. See Note [Expansions].

#include "aten/kernel.h"
#include "record/operator_info.h"
#include "wholebatch/frontend.h"

namespace wholebatch::record {

class Parts;

class Expander {
 public:
  explicit Expander(Frontend& frontend) : frontend_(frontend) {}

  /// Gives a new kernel the expansion that its entry has for this call, if any.
  void expand(Kernel& kernel, const rules::Call& call, const OperatorInfo& info);

  /// While an expansion runs, its calls come back through the front end, and belong here.
  bool is_open() const { return open_ != nullptr; }
  void dispatch(const c10::OperatorHandle& op, Stack& stack);

 private:
  bool lower(const OperatorInfo& info, const c10::OperatorHandle& op, Stack& stack);

  Frontend& frontend_;
  Parts* open_ = nullptr;
  /// The operator whose lowering is running. Its own calls of that operator are not lowered again.
  const OperatorInfo* lowering_ = nullptr;
};

}  // namespace wholebatch::record
