#pragma once

// The little that the C++ tests need, so that they build wherever the planner does.

#include <source_location>
#include <stdexcept>
#include <string>

namespace wholebatch::testing {

/// Adds a test to those that `main` runs.
bool add_test(const char* name, void (*test)()) noexcept;

inline void expect(bool holds, const std::string& detail = "",
                   std::source_location where = std::source_location::current()) {
  if (!holds) {
    throw std::runtime_error(std::string(where.file_name()) + ":" + std::to_string(where.line()) +
                             " " + detail);
  }
}

inline void expect_text(const std::string& actual, const std::string& expected,
                        std::source_location where = std::source_location::current()) {
  expect(actual == expected, "got:\n" + actual, where);
}

}  // namespace wholebatch::testing

#define TEST(name)                                                        \
  void name();                                                            \
  const bool name##_added = ::wholebatch::testing::add_test(#name, name); \
  void name()
