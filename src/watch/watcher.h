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
// A search doubles the scale at which the gauges behind it may start another, unless they speed up
// or come to rest. So a buffer that fills for n steps, or a cycle of n steps, costs log n searches.

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "watch/gauges.h"
#include "watch/search.h"
#include "watch/trend.h"

namespace wholebatch::watch {

struct Verdict {
  /// Their paths may be followed only until the user's code runs again.
  std::vector<Growth> growths;
  /// It covers a number of steps that doubles with this.
  int scale = 0;
  /// It looked again, for twice as long, at what an earlier verdict found.
  bool is_review = false;
  bool saw_shapes_vary = false;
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
  /// Call it once the verdict is dealt with and `objects` has gone. What a search took or freed
  /// until then is the program's for no watch.
  void resume();
  /// Evenly spaced, and thinned out as the run goes on.
  const std::vector<Sample>& curve() const { return curve_; }

 private:
  struct Signal {
    Trend trend;
    int least_scale = 0;
    double known_rate = 0;
    int64_t last_rise = 0;
    /// While it is behind the search: its minimum before the last census, and since.
    std::optional<int64_t> floor;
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
