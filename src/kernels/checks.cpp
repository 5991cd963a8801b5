#include "kernels/checks.h"

#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <span>

#include "kernels/ops.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

at::Tensor in_range_kernel(const at::Tensor& self, double low, double high,
                           std::string_view message) {
  if (self.is_meta()) {
    return at::empty_like(self);
  }
  check_range(self, low, high, message);
  return self.clone();
}

}  // namespace

void check_range(const at::Tensor& self, double low, double high, std::string_view message) {
  if (self.numel() == 0 || self.is_meta()) {
    return;
  }
  // aminmax would copy a tensor that is not contiguous.
  const at::Tensor least = self.amin();
  const at::Tensor most = self.amax();
  if (self.is_cpu()) {
    TORCH_CHECK(least.item<double>() >= low && most.item<double>() <= high, message);
  } else {
    at::_assert_async(least.to(at::kDouble).ge(low) & most.to(at::kDouble).le(high), message);
  }
}

void check_indices(const at::Tensor& indices, int64_t size, std::optional<int64_t> ignored,
                   std::string_view noun) {
  if (!indices.is_cpu()) {
    // `gather` asserts that its indices are in range, and takes one launch.
    const at::Tensor wide = indices.to(at::kLong).reshape(-1);
    const at::Tensor table = at::empty({1}, wide.options().dtype(at::kByte)).expand({size});
    table.gather(0, ignored ? wide * wide.ne(*ignored) : wide);
    return;
  }
  const at::Tensor dense = indices.contiguous();
  AT_DISPATCH_INTEGRAL_TYPES(dense.scalar_type(), "check_indices", [&] {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): they are numbers
    for (const int64_t index : std::span(dense.const_data_ptr<scalar_t>(), dense.numel())) {
      TORCH_CHECK_INDEX((index >= 0 && index < size) || index == ignored, noun, " ", index,
                        " is out of bounds.");
    }
  });
}

at::Tensor in_range(const at::Tensor& self, double low, double high, std::string_view message) {
  static const auto op = find_op("wholebatch::in_range", in_range_kernel);
  return op.call(self, low, high, message);
}

TORCH_LIBRARY_FRAGMENT(wholebatch, library) {
  library.def("in_range(Tensor self, float low, float high, str message) -> Tensor");
  library.impl("in_range", c10::DispatchKey::CompositeExplicitAutograd, in_range_kernel);
}

}  // namespace wholebatch::ops
