#include "run/spill.h"

#include <ATen/ops/empty.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <map>

#include "aten/tensor_type.h"
#include "wholebatch/errors.h"

namespace wholebatch::run {
namespace {

at::Tensor bytes_of(const at::Tensor& dense) {
  const TensorType type = bytes_type({0, static_cast<int64_t>(dense.nbytes())}, dense.device());
  return alias(dense, type.geometry, type.element);
}

class File {
 public:
  explicit File(std::string folder) : folder_(std::move(folder)) {
#ifdef O_TMPFILE
    descriptor_ = open(folder_.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
#endif
    if (descriptor_ < 0) {
      std::string path = folder_ + "/wholebatch-XXXXXX";
      descriptor_ = mkstemp(path.data());
      if (descriptor_ < 0) {
        fail("create a file");
      }
      unlink(path.c_str());
    }
  }

  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    // A forked worker may still hold the descriptor, and must not hold the space.
    [[maybe_unused]] const int ignored = getpid() == owner_ ? ftruncate(descriptor_, 0) : 0;
    close(descriptor_);
  }

  /// The first gap that is large enough.
  int64_t claim(int64_t bytes) {
    int64_t start = 0;
    for (const auto& [begin, size] : extents_) {
      if (begin - start >= bytes) {
        break;
      }
      start = begin + size;
    }
    extents_.emplace(start, bytes);
    return start;
  }

  void give_back(int64_t start) { extents_.erase(start); }

  template <class Transfer, class Byte>
  void transfer(Transfer call, Byte* data, int64_t bytes, int64_t offset,
                const char* action) const {
    for (int64_t done = 0; done < bytes;) {
      errno = EIO;  // What an early end of the file is reported as.
      const ssize_t moved = call(descriptor_, data + done, bytes - done, offset + done);
      if (moved <= 0 && errno != EINTR) {
        fail(action);
      }
      done += std::max<ssize_t>(moved, 0);
    }
  }

  void read_ahead([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t bytes) const {
#ifdef POSIX_FADV_WILLNEED
    posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
#endif
  }

 private:
  [[noreturn]] void fail(const std::string& action) const {
    throw SpillError(errno, std::generic_category(),
                     "wholebatch: the step was not applied. Free some space, pass another spill= "
                     "folder, or raise the budget. Could not " +
                         action + " in '" + folder_ + "'");
  }

  std::string folder_;
  int descriptor_ = -1;
  pid_t owner_ = getpid();
  std::map<int64_t, int64_t> extents_;
};

class FileBlob final : public Blob {
 public:
  FileBlob(std::shared_ptr<File> file, int64_t bytes)
      : file_(std::move(file)), start_(file_->claim(std::max<int64_t>(bytes, 1))) {}
  FileBlob(const FileBlob&) = delete;
  FileBlob& operator=(const FileBlob&) = delete;
  ~FileBlob() override { file_->give_back(start_); }

  void write(int64_t offset, const at::Tensor& from) override {
    const at::Tensor bytes = bytes_of(from).cpu();
    file_->transfer(pwrite, bytes.const_data_ptr<uint8_t>(), bytes.numel(), start_ + offset,
                    "write");
  }

  void read(int64_t offset, const at::Tensor& into) override {
    const at::Tensor bytes = bytes_of(into);
    const at::Tensor host = bytes.is_cpu() ? bytes : at::empty(bytes.sizes(), at::kByte);
    file_->transfer(pread, host.mutable_data_ptr<uint8_t>(), host.numel(), start_ + offset, "read");
    bytes.copy_(host);
  }

  void read_ahead(int64_t offset, int64_t bytes) override {
    file_->read_ahead(start_ + offset, bytes);
  }

 private:
  std::shared_ptr<File> file_;
  int64_t start_;
};

class FileSpill final : public Spill {
 public:
  explicit FileSpill(const std::string& folder) : file_(std::make_shared<File>(folder)) {}

  std::shared_ptr<Blob> reserve(int64_t bytes) override {
    return std::make_shared<FileBlob>(file_, bytes);
  }

 private:
  std::shared_ptr<File> file_;
};

/// Copies are queued on the device's stream, so the host runs ahead of them by itself.
class PinnedBlob final : public Blob {
 public:
  explicit PinnedBlob(int64_t bytes)
      : bytes_(at::empty({bytes}, at::TensorOptions(at::kByte).pinned_memory(true))) {}

  void write(int64_t offset, const at::Tensor& from) override {
    part(offset, from).copy_(bytes_of(from), /*non_blocking=*/true);
  }

  void read(int64_t offset, const at::Tensor& into) override {
    bytes_of(into).copy_(part(offset, into), /*non_blocking=*/true);
  }

  void read_ahead(int64_t /*offset*/, int64_t /*bytes*/) override {}

 private:
  at::Tensor part(int64_t offset, const at::Tensor& like) const {
    return bytes_.narrow(0, offset, static_cast<int64_t>(like.nbytes()));
  }

  at::Tensor bytes_;
};

class PinnedSpill final : public Spill {
 public:
  std::shared_ptr<Blob> reserve(int64_t bytes) override {
    return std::make_shared<PinnedBlob>(bytes);
  }
};

}  // namespace

std::unique_ptr<Spill> open_spill(const std::string& where) {
  if (where == kSpillToHost) {
    return std::make_unique<PinnedSpill>();
  }
  return std::make_unique<FileSpill>(where);
}

}  // namespace wholebatch::run
