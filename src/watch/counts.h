#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace wholebatch::watch {

/// One number for each member of an enumeration that ends with `End`.
template <class Name>
struct Counts {
  static constexpr auto kSize = static_cast<size_t>(Name::End);

  int64_t& operator[](Name name) { return values[static_cast<size_t>(name)]; }
  int64_t operator[](Name name) const { return values[static_cast<size_t>(name)]; }

  Counts& operator+=(const Counts& other) {
    for (size_t i = 0; i < kSize; ++i) {
      values[i] += other.values[i];
    }
    return *this;
  }

  Counts& operator-=(const Counts& other) {
    for (size_t i = 0; i < kSize; ++i) {
      values[i] -= other.values[i];
    }
    return *this;
  }

  friend Counts operator-(Counts left, const Counts& right) { return left -= right; }

  std::array<int64_t, kSize> values{};
};

}  // namespace wholebatch::watch
