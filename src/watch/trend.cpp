#include "watch/trend.h"

#include <algorithm>
#include <utility>

namespace wholebatch::watch {

std::vector<Trend::Rise> Trend::add(int64_t value, double least_rate) {
  const int64_t drop = std::exchange(last_, value) - value;
  ++count_;
  std::vector<Rise> rises;
  for (int scale = 0; scale < kScales; ++scale) {
    auto& blocks = blocks_.at(scale);
    Block& open = blocks.back();
    open = {std::min(open.low, value), std::max(open.largest_drop, count_ > 1 ? drop : 0)};
    if (count_ % block_steps(scale) != 0) {
      continue;
    }
    if (count_ >= kBlocks * block_steps(scale)) {
      if (const auto rate = rate_of(blocks, scale, least_rate)) {
        rises.push_back({scale, *rate, open.low});
      }
    }
    std::ranges::rotate(blocks, blocks.begin() + 1);
    open = {};
  }
  return rises;
}

std::optional<double> Trend::rate_of(const std::array<Block, kBlocks>& blocks, int scale,
                                     double least_rate) {
  const auto steps = static_cast<double>(block_steps(scale));
  int64_t smallest_rise = INT64_MAX;
  int64_t largest_drop = 0;
  for (size_t i = 1; i < blocks.size(); ++i) {
    smallest_rise = std::min(smallest_rise, blocks.at(i).low - blocks.at(i - 1).low);
    largest_drop = std::max(largest_drop, blocks.at(i).largest_drop);
  }
  // The smallest rise gives the rate, since the first may include the run's warm-up.
  const double rate = static_cast<double>(smallest_rise) / steps;
  const bool rises = rate > 0 && rate >= least_rate && 3 * smallest_rise > 2 * largest_drop;
  return rises ? std::optional(rate) : std::nullopt;
}

}  // namespace wholebatch::watch
