#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "wholebatch/export.h"

namespace c10d {
class ProcessGroup;
}

namespace wholebatch {

/// An amount of memory: so many bytes, or a share of what is free on the computing device.
struct Amount {
  int64_t bytes = 0;
  /// Used if `bytes` is zero. The default is what can be taken safely.
  double share = 0.8;

  /// Reads text such as "2GiB", "500 mb" or "80%".
  WHOLEBATCH_API static Amount parse(std::string_view text);
  WHOLEBATCH_API static Amount of_bytes(int64_t bytes);
};

enum class Random : uint8_t {
  Counter,  ///< Draws on split tensors are made a micro-batch at a time, from a key.
  Torch,    ///< Each draw is made whole and at once, as without wholebatch.
};

struct Options {
  Amount memory;
  /// The most rows of a micro-batch.
  std::optional<int64_t> micro_batch;
  /// A folder for what does not fit, or "host" for pinned memory beside a GPU.
  std::optional<std::string> spill;
  /// Throw where an operator would take a split tensor whole for want of a rule.
  bool strict = false;
  Random random = Random::Counter;
  /// The block will only be planned, so its tensors may be on the meta device.
  bool rehearsal = false;
  /// False has a scope run its body as plain LibTorch.
  bool enabled = true;
  /// The processes whose rows `split` joins into one batch. It must outlive the block.
  c10d::ProcessGroup* batch_across = nullptr;
  /// False gives up "all or nothing" for memory: each write to a tensor from before the block is
  /// made as soon as nothing needs the old value.
  bool atomic = true;

  /// Throws if an option cannot work.
  WHOLEBATCH_API void check() const;
};

/// Bytes as text that `Amount::parse` reads back, rounded up.
WHOLEBATCH_API std::string format_bytes(int64_t bytes);

}  // namespace wholebatch
