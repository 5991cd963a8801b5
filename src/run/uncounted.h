#pragma once

#include <memory>

namespace wholebatch::run {

/// While one lives, this thread takes CPU memory as a thread outside any block does: it is neither
/// counted nor refused.
class Uncounted {
 public:
  Uncounted();
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted();

 private:
  std::shared_ptr<void> ledger_;
};

}  // namespace wholebatch::run
