#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace wholebatch::watch {

/// The number of steps in a block of that scale.
constexpr int64_t block_steps(int scale) { return int64_t{2} << scale; }

/// Tells when a series is rising, at every scale of time, in memory logarithmic in its length.
///
/// At each scale the series is cut into blocks of `block_steps(scale)`. It rises if the minima of
/// the last four blocks rise, by more than two thirds of its largest drop in one step. Minima
/// ignore spikes, and a block that is longer than a cycle ignores the cycle.
class Trend {
 public:
  static constexpr int kBlocks = 4;

  struct Rise {
    int scale;
    double rate;
    /// The minimum of the last block.
    int64_t floor;
  };

  /// Returns the rises of at least `least_rate` a step that end with this value, shortest first.
  std::vector<Rise> add(int64_t value, double least_rate);

 private:
  static constexpr int kScales = 32;

  struct Block {
    int64_t low = INT64_MAX;
    int64_t largest_drop = 0;
  };

  static std::optional<double> rate_of(const std::array<Block, kBlocks>& blocks, int scale,
                                       double least_rate);

  int64_t count_ = 0;
  int64_t last_ = 0;
  /// The latest blocks of each scale. The last is still being filled.
  std::array<std::array<Block, kBlocks>, kScales> blocks_;
};

}  // namespace wholebatch::watch
