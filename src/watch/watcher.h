#pragma once

// The leak finder. It reads the gauges at each step, and starts a search when one of them rises.
//
//   Watcher watcher(locate, count_objects);
//   for (;;) {
//     train();
//     if (auto verdict = watcher.step(0, objects)) report(verdict->growths);
//     watcher.resume();
//   }
//
// Note [Backing off]
// After a search, the gauges that started it can start another only by rising over twice as many
// steps. That limit is lifted if they rise faster or stop rising. So a buffer that fills for n
// steps, or a cycle of n steps, costs log n searches.

#include <array>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "watch/gauges.h"
#include "watch/search.h"
#include "watch/trend.h"

namespace wholebatch::watch {

/// The result of one search.
struct Verdict {
  /// Their paths may be followed only until the user's code runs again.
  std::vector<Growth> growths;
  /// The length of the search doubles with each scale.
  int scale = 0;
  /// The search was a review: it checked an earlier verdict's growth over twice as many steps.
  bool is_review = false;
  /// In this search or an earlier one.
  bool saw_shapes_vary = false;
  /// See `Tracer::sizes`.
  std::set<int64_t> sizes;
};

/// Growth since the watch began.
struct Sample {
  int64_t step;
  int64_t host_bytes;
  int64_t device_bytes;
  int64_t other_bytes;
};

class Watcher {
 public:
  Watcher(Locate locate, Gauges::CountObjects count_objects);

  /// `probes` is any count that a leak would raise.
  std::optional<Verdict> step(int64_t probes, Objects& objects);
  /// Call it after each `step`, once the verdict and `objects` are destroyed. What a census took or
  /// freed in between is subtracted from the later readings of all watchers.
  void resume();
  /// Evenly spaced, and thinned out as the run goes on.
  const std::vector<Sample>& curve() const { return curve_; }

 private:
  /// What is known of one gauge.
  struct Signal {
    Trend trend;
    int least_scale = 0;
    double known_rate = 0;
    int64_t last_rise = 0;
    /// Set if its rise is being searched for: its minimum before the last census.
    std::optional<int64_t> floor;
    /// Its minimum since that census.
    int64_t low = 0;
    /// Its level one block before the search ends.
    int64_t late = 0;
  };

  struct Review {
    int scale;
    int64_t began;
  };

  static constexpr auto kSignals = static_cast<size_t>(Gauge::WholeHeap);

  /// Returns the shortest scale at which a gauge calls for a search.
  std::optional<int> follow_trends(const Reading& level);
  bool keeps_rising(const Reading& level);
  void start_search(int scale, int64_t began, bool is_review);
  Verdict end_search();
  void add_to_curve(const Reading& level);

  Locate locate_;
  Gauges gauges_;
  Reading start_;
  /// The reading of this step, if it had a census.
  std::optional<Reading> before_census_;
  int64_t step_ = 0;
  std::array<Signal, kSignals> signals_;
  std::unique_ptr<Search> search_;
  bool is_review_ = false;
  /// The review that is under way, or that a shorter search has put off.
  std::optional<Review> review_;
  bool saw_shapes_vary_ = false;
  std::vector<Sample> curve_;
  int64_t curve_spacing_ = 1;
};

}  // namespace wholebatch::watch
