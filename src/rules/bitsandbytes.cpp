// The operators of bitsandbytes, which get these rules when they are first met.

#include <map>

#include "rules/custom.h"

namespace wholebatch::rules {
namespace {

/// The library's fallback for a CPU unpacks through indices in int64, and through float32.
int64_t unpacking_bytes(const Builder& builder, int64_t elements) {
  constexpr int64_t kBytesAnElement = 16;
  return builder.kernel().elements[0].device.is_cpu() ? kBytesAnElement * elements : 0;
}

void dequantise(Builder& builder) {
  builder.kernel().fixed_workspace = unpacking_bytes(builder, builder.result_geometry(0).numel());
}

/// A product of the rows of "A" with a weight that stays whole.
void describe_product(Builder& builder, const char* pattern) {
  builder.pattern(pattern);
  Kernel& kernel = builder.kernel();
  const ir::Geometry& result = builder.result_geometry(0);
  kernel.flops = 2.0 * static_cast<double>(result.numel() * builder.tensor("A").size(-1));
  kernel.slicing.can_widen = false;
  kernel.operands[0].workspace = builder.operand_geometry(0).bytes();
  kernel.results[0].workspace = 2 * result.numel() * int64_t{sizeof(float)};
}

void product_4bit(Builder& builder) {
  describe_product(builder, "A:._ -> ._");
  const int64_t weights = c10::multiply_integers(builder["shapeB"].toIntVector());
  builder.kernel().fixed_workspace =
      weights * builder.result_geometry(0).itemsize + unpacking_bytes(builder, weights);
}

void quantise_rows(Builder& builder) {
  // With a threshold, a column is set apart if any row of the batch has an outlier in it.
  TORCH_CHECK_NOT_IMPLEMENTED(builder.number("threshold") == 0, "the outliers depend on all rows");
  builder.pattern("A:r_ -> r_ r");
  builder.makes_temporaries("A", 2);
}

}  // namespace

std::optional<Entry> rule_of_bitsandbytes(std::string_view name) {
  static const std::map<std::string_view, void (*)(Builder&)> kRules{
      {"bitsandbytes::dequantize_4bit", dequantise},
      {"bitsandbytes::dequantize_blockwise", dequantise},
      {"bitsandbytes::int8_vectorwise_dequant",
       [](Builder& builder) { builder.pattern("A:r_ stats:r -> r_"); }},
      {"bitsandbytes::gemm_4bit", product_4bit},
      {"bitsandbytes::int8_vectorwise_quant", quantise_rows},
      {"bitsandbytes::int8_linear_matmul",
       [](Builder& builder) { describe_product(builder, "A:._ -> ._"); }},
      {"bitsandbytes::int8_scaled_mm",
       [](Builder& builder) { describe_product(builder, "A:r_ row_stats:r -> r_"); }},
      {"bitsandbytes::int8_mm_dequant",
       [](Builder& builder) { builder.pattern("A:r_ row_stats:r -> r_"); }},
  };
  const auto found = kRules.find(name);
  return found != kRules.end() ? std::optional(Entry{.describe = found->second}) : std::nullopt;
}

}  // namespace wholebatch::rules
