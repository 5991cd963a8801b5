#include "watch/watcher.h"

#include <algorithm>
#include <atomic>

namespace wholebatch::watch {
namespace {

constexpr size_t kMostSamples = 2048;
/// The first steps are read exactly however slow that is, so that the step at which an early leak
/// is found does not depend on the machine.
constexpr int64_t kExactSteps = 16;

/// The least rise a step that is worth a search. Counts are exact, and the heap has some noise.
double least_rate(size_t gauge) {
  switch (static_cast<Gauge>(gauge)) {
    case Gauge::Heap:
      return 512;
    case Gauge::Mapped:
      return 2 << 10;
    case Gauge::Objects:
      return 64;
    default:
      return 0;
  }
}

/// What the searches of all watches have taken, less what they have freed.
std::array<std::atomic<int64_t>, Reading::kSize> footprint;

Reading without_footprint(Reading reading) {
  for (size_t gauge = 0; gauge < Reading::kSize; ++gauge) {
    reading.values.at(gauge) -= footprint.at(gauge);
  }
  return reading;
}

}  // namespace

Watcher::Watcher(Locate locate, Gauges::CountObjects count_objects)
    : locate_(locate), gauges_(count_objects) {
  curve_.reserve(kMostSamples);
  start_ = without_footprint(gauges_.read(true));
  add_to_curve({});
}

std::optional<Verdict> Watcher::step(int64_t probes, Objects& objects) {
  ++step_;
  const bool begins_block = step_ % block_steps(0) == 1;
  const bool is_exact =
      (search_ && search_->end_step(step_)) || (step_ <= kExactSteps && begins_block);
  const Reading reading = search_ || begins_block ? gauges_.read(is_exact) : gauges_.read_tensors();
  HostCount::next_step();
  Reading level = without_footprint(reading) - start_;
  level[Gauge::Probes] = probes;
  add_to_curve(level);
  const std::optional<int> scale = follow_trends(level);

  std::optional<Verdict> verdict;
  if (search_) {
    const bool goes_on = keeps_rising(level);
    try {
      if (goes_on && search_->advance(step_, level, gauges_, objects)) {
        before_census_ = reading;
      }
    } catch (...) {  // Such as Ctrl-C. The search cannot finish without this census.
      search_.reset();
      review_.reset();
      throw;
    }
    if (!goes_on || step_ == search_->last_step()) {
      verdict = end_search();
    }
  }
  if (scale && !verdict && (!search_ || *scale < search_->scale())) {
    start_search(*scale, step_ - Trend::kBlocks * block_steps(*scale), false);
  }
  if (search_) {
    search_->begin_step(step_ + 1);
  }
  return verdict;
}

void Watcher::resume() {
  if (const auto before = std::exchange(before_census_, std::nullopt)) {
    const Reading taken = gauges_.read(true) - *before;
    for (size_t gauge = 0; gauge < Reading::kSize; ++gauge) {
      footprint.at(gauge) += taken.values.at(gauge);
    }
  }
}

std::optional<int> Watcher::follow_trends(const Reading& level) {
  std::optional<int> scale;
  for (size_t gauge = 0; gauge < kSignals; ++gauge) {
    Signal& signal = signals_.at(gauge);
    const int64_t value = level.values.at(gauge);
    signal.low = std::min(signal.low, value);
    for (const Trend::Rise& rise : signal.trend.add(value, least_rate(gauge))) {
      signal.last_rise = step_;
      if (rise.rate > 1.5 * signal.known_rate) {  // Note [Backing off]
        signal.least_scale = std::min(signal.least_scale, rise.scale);
        signal.known_rate = rise.rate;
      }
      if (rise.scale >= signal.least_scale) {
        scale = std::min(scale.value_or(rise.scale), rise.scale);
      }
      // A gauge that starts to rise in the second half of a search waits for the next one.
      if (!signal.floor && (!search_ || step_ < search_->middle_step())) {
        signal.floor = rise.floor;
        signal.low = INT64_MAX;
      }
    }
    if (step_ - signal.last_rise > Trend::kBlocks * block_steps(signal.least_scale)) {
      signal.least_scale = 0;
      signal.known_rate = 0;
    }
  }
  if (!search_ && !scale) {
    for (Signal& signal : signals_) {
      signal.floor.reset();
    }
  }
  return scale;
}

bool Watcher::keeps_rising(const Reading& level) {
  const int64_t block = block_steps(search_->scale());
  const bool is_last = step_ == search_->last_step();
  const bool is_due = is_last || step_ == search_->middle_step();
  bool rises = false;
  for (size_t gauge = 0; gauge < kSignals; ++gauge) {
    Signal& signal = signals_.at(gauge);
    const int64_t value = level.values.at(gauge);
    if (step_ == search_->last_step() - block) {
      signal.late = value;
    }
    if (is_due && signal.floor) {
      const auto least = static_cast<int64_t>(least_rate(gauge)) * block;
      const bool has_just_ended = is_last && !is_review_ && value <= signal.late + least;
      rises |= signal.low > *signal.floor + least && !has_just_ended;
      signal.floor = std::exchange(signal.low, INT64_MAX);
    }
  }
  return rises || !is_due;
}

void Watcher::start_search(int scale, int64_t began, bool is_review) {
  const bool is_first = std::ranges::any_of(
      signals_, [](const Signal& signal) { return signal.floor && signal.least_scale == 0; });
  search_.reset();
  search_ = std::make_unique<Search>(step_, scale, began, is_first && !is_review, locate_);
  is_review_ = is_review;
}

Verdict Watcher::end_search() {
  saw_shapes_vary_ |= search_->tracer().saw_shapes_vary();
  Verdict verdict{std::move(search_->growths()), search_->scale(), is_review_, saw_shapes_vary_,
                  search_->tracer().sizes()};
  const int64_t began = search_->began();
  search_.reset();
  if (is_review_) {
    review_.reset();
  }
  if (!review_ && !verdict.growths.empty()) {
    review_ = {verdict.scale + 1, began};
  }
  for (Signal& signal : signals_) {
    if (signal.floor) {
      signal.least_scale =
          std::max(signal.least_scale, review_ ? review_->scale : verdict.scale + 1);
    }
    if (!review_) {
      signal.floor.reset();
    }
  }
  if (review_) {
    start_search(review_->scale, review_->began, true);
  }
  return verdict;
}

void Watcher::add_to_curve(const Reading& level) {
  if (step_ % curve_spacing_ != 0) {
    return;
  }
  curve_.push_back({step_, level[Gauge::HostBytes], level[Gauge::DeviceBytes],
                    std::max(level[Gauge::Heap], level[Gauge::Resident])});
  if (curve_.size() == kMostSamples) {
    curve_spacing_ *= 2;
    std::erase_if(curve_, [&](const Sample& sample) { return sample.step % curve_spacing_ != 0; });
  }
}

}  // namespace wholebatch::watch
