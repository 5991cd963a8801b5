#pragma once

// Checksums that tell whether data has changed, or differs between processes. Not cryptographic.

#include <ATen/core/Tensor.h>

#include <bit>
#include <cstdint>
#include <string_view>

namespace wholebatch {

/// A bijection of either argument, so a change to any single word of a sequence shows.
inline uint64_t mixed(uint64_t sum, uint64_t word) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  return std::rotl(sum ^ word, 29) * kOdd;
}

uint64_t checksum(std::string_view bytes);

/// Of each dense array's elements, in the order of its memory. Gaps between them do not count. An
/// undefined tensor has zero. The host waits for an accelerator once, for them all.
std::vector<uint64_t> checksums(at::TensorList tensors);

/// A view with each of an expanded tensor's elements once.
at::Tensor unexpanded(const at::Tensor& tensor);

}  // namespace wholebatch
