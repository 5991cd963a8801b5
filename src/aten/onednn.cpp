#include "aten/onednn.h"

#include <ATen/ops/ones.h>

namespace at::native {

/// LibTorch exports it and installs no header for it. Being weak, it is null where it is missing.
__attribute__((weak, visibility("default"))) void mkldnn_matmul(const Tensor& left,
                                                                const Tensor& right,
                                                                const Tensor& result, float beta,
                                                                float alpha);

}  // namespace at::native

namespace wholebatch {

bool has_onednn_product() {
  if (&at::native::mkldnn_matmul == nullptr) {
    return false;
  }
  try {  // It refuses a processor that has no instructions for bfloat16.
    const auto matrix = [] { return at::ones({2, 2}, at::kFloat); };
    onednn_product(matrix(), matrix(), matrix(), false);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

void onednn_product(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
                    bool adds) {
  at::native::mkldnn_matmul(left, right, result, adds ? 1 : 0, 1);
}

}  // namespace wholebatch
