#pragma once

// The large values that stay whole, and why, for the report.

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "common/explain.h"

namespace wholebatch {

class WholeValues {
 public:
  /// Smaller values are never named.
  static constexpr int64_t kLeastBytes = int64_t{64} << 10;

  /// Those of a plan for this graph. `is_read` is whether it runs in mid-step.
  void add(const ir::Graph& graph, const plan::Plan& plan, const Explainer::Sites& sites,
           bool is_read);
  void add(const WholeValue& value);

  /// Those that are large beside this peak, alone or with their like.
  std::vector<WholeValue> beside(int64_t peak_bytes) const;

 private:
  /// By their cause, shape and reason.
  std::map<std::tuple<std::string, ir::Shape, std::string>, WholeValue> values_;
};

}  // namespace wholebatch
