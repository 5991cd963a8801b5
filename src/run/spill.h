#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

namespace wholebatch::run {

/// Bytes that wait outside the computing device. The space is given back with the object.
class Blob {
 public:
  Blob() = default;
  Blob(const Blob&) = delete;
  Blob& operator=(const Blob&) = delete;
  virtual ~Blob() = default;

  /// These move the memory of a dense tensor, in the order in which it lies.
  virtual void write(int64_t offset, const at::Tensor& from) = 0;
  virtual void read(int64_t offset, const at::Tensor& into) = 0;
  /// Says that these bytes will be read soon.
  virtual void read_ahead(int64_t offset, int64_t bytes) = 0;
};

class Spill {
 public:
  Spill() = default;
  Spill(const Spill&) = delete;
  Spill& operator=(const Spill&) = delete;
  virtual ~Spill() = default;

  virtual std::shared_ptr<Blob> reserve(int64_t bytes) = 0;
};

inline constexpr const char* kSpillToHost = "host";

/// `where` is a folder, or kSpillToHost for pinned memory. A folder gets one file that has no
/// name, so nothing is left behind however the process ends.
std::unique_ptr<Spill> open_spill(const std::string& where);

}  // namespace wholebatch::run
