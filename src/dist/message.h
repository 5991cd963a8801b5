#pragma once

// What processes tell each other, as bytes. A reader takes the items in the writer's order.
//
//   std::string bytes = Writer().number(3).text("rows").bytes();
//   Reader reader(bytes);
//   int64_t count = reader.number();

#include <c10/util/Exception.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace wholebatch::dist {

class Writer {
 public:
  /// Seven bits a byte, so that most messages fit one frame.
  Writer& number(int64_t value) {
    auto rest = static_cast<uint64_t>(value);
    for (; rest >= 0x80; rest >>= 7) {
      bytes_.push_back(static_cast<char>(rest | 0x80));
    }
    bytes_.push_back(static_cast<char>(rest));
    return *this;
  }

  template <class Range>
  Writer& numbers(const Range& values) {
    number(std::ssize(values));
    for (const auto value : values) {
      number(static_cast<int64_t>(value));
    }
    return *this;
  }

  Writer& text(std::string_view value) {
    number(std::ssize(value));
    bytes_.append(value);
    return *this;
  }

  Writer& append(const Writer& more) {
    bytes_.append(more.bytes_);
    return *this;
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string bytes) : bytes_(std::move(bytes)) {}

  int64_t number() {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      value |= uint64_t{byte & 0x7FU} << (shift % 64);
      if (byte < 0x80) {
        return static_cast<int64_t>(value);
      }
    }
  }

  std::vector<int64_t> numbers() {
    std::vector<int64_t> values;
    for (int64_t count = number(); count > 0; --count) {
      values.push_back(number());
    }
    return values;
  }

  std::string text() { return std::string(take(number())); }

 private:
  std::string_view take(size_t size) {
    TORCH_CHECK(size <= bytes_.size() - next_,
                "wholebatch: a message from another process makes no "
                "sense. All must run the same version, and issue their own collectives in step.");
    return std::string_view(bytes_).substr(std::exchange(next_, next_ + size), size);
  }

  std::string bytes_;
  size_t next_ = 0;
};

}  // namespace wholebatch::dist
