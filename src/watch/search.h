#pragma once

// The costly part of a watch, which runs only once a gauge has risen.
//
// It takes three censuses of what the user's variables lead to, and traces operators meanwhile.
// If at the second the gauges have risen by more than those variables explain, it "goes far": the
// remaining censuses cover every object of the process. Growth that is still unexplained is
// reported without a holder.

#include <optional>
#include <vector>

#include "watch/gauges.h"
#include "watch/growth.h"
#include "watch/tracer.h"

namespace wholebatch::watch {

/// The objects of the front end's language.
class Objects {
 public:
  Objects() = default;
  Objects(const Objects&) = delete;
  Objects& operator=(const Objects&) = delete;
  virtual ~Objects() = default;

  /// Adds the reachable objects to `taker`, as in Note [Paths]. They must stay alive and unchanged
  /// until the next call or the end of `Watcher::step`.
  virtual void walk(CensusTaker& taker, bool goes_far) = 0;
  virtual void collect_garbage() = 0;
};

class Search {
 public:
  /// Starts after `step`, for a rise at `scale` that began after step `began`. If `is_thorough`,
  /// it traces every step, and otherwise only a few before each census.
  Search(int64_t step, int scale, int64_t began, bool is_thorough, Locate locate);

  int scale() const { return scale_; }
  int64_t began() const { return began_; }
  int64_t middle_step() const { return first_step_ + spacing_; }
  int64_t last_step() const { return first_step_ + 2 * spacing_; }
  const Tracer& tracer() const { return tracer_; }

  /// At each step, call `end_step`, `advance` and `begin_step`, in that order. `end_step` returns
  /// whether the gauges must be read exactly.
  bool end_step(int64_t step);
  /// `level` is a reading without what the watch itself took or freed. Returns whether it took a
  /// census. After that of the last step, `growths` has the result.
  bool advance(int64_t step, const Reading& level, Gauges& gauges, Objects& objects);
  void begin_step(int64_t step);

  std::vector<Growth>& growths() { return growths_; }

 private:
  /// A census with the gauges of the same step.
  struct Survey : Dated {
    Reading level;
    /// What the gauges count and the census did not reach.
    Reading unreached;
  };

  /// How a gauge moved in the steps that had no new shapes.
  struct Tally {
    void add(int64_t change);
    /// Whether it mostly rose, at half of `rate` or more.
    bool confirms(double rate) const;

    int64_t steps = 0;
    int64_t up = 0;
    int64_t down = 0;
  };

  /// Growth a step between two surveys that no holder explains.
  struct Rest {
    double allocations = 0;
    double host = 0;
    double device = 0;
    double heap = 0;
    double resident = 0;

    bool has_tensors() const { return allocations > 0 && (host > 0 || device > 0); }
  };

  int64_t far_step() const { return middle_step() + spacing_ * 3 / 5; }
  bool is_census_step(int64_t step) const;
  Survey survey(int64_t step, const Reading& level, Gauges& gauges, Objects& objects,
                bool goes_far);
  static Rest rest_between(const Survey& before, const Survey& after);
  /// The rate of native growth, or zero if it is too small or may be caches filling.
  double native_rate(const Rest& rest) const;
  bool is_urgent(double rate, int64_t free) const;

  void conclude(int64_t step, const Reading& level, Gauges& gauges, Objects& objects);
  void add_garbage(const Reading& freed, const Rest& first);
  void add_unreached(const Rest& rest, const Census& census);

  int scale_;
  int64_t began_;
  int64_t first_step_;
  int64_t spacing_;
  bool is_thorough_;
  Tracer tracer_;
  bool is_traced_ = false;
  /// The last step was traced and had no new shapes.
  bool is_familiar_ = false;
  uint64_t sequence_ = 0;
  Reading last_level_;
  Tally heap_;
  Tally resident_;
  Survey first_;
  Survey middle_;
  /// If the search goes far, the surveys of all objects at `middle_step` and `far_step`.
  std::vector<Survey> far_;
  /// That of the latest survey, while `advance` runs.
  std::optional<CensusTaker> taker_;
  std::vector<Growth> growths_;
};

}  // namespace wholebatch::watch
