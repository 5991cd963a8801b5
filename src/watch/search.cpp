#include "watch/search.h"

#include <algorithm>
#include <cmath>

namespace wholebatch::watch {
namespace {

using Kind = Growth::Kind;

/// Steps between censuses, at the shortest scale.
constexpr int64_t kSpacing = 5;
/// A search that starts by `kLastEarlyStep` ends by `kFirstVerdict`. So a leak that is there from
/// the start is found within 20 steps, even if warm-up hides it at first.
constexpr int64_t kLastEarlyStep = 12;
constexpr int64_t kFirstVerdict = 19;

// The least total, and the least rate a step, at which growth outside tensors is reported.
constexpr double kLeastObjectBytes = 256 << 10;
constexpr double kLeastHeapBytes = 512 << 10;
constexpr double kLeastHeapRate = 4 << 10;
constexpr double kLeastResidentBytes = 4 << 20;
constexpr double kLeastResidentRate = 32 << 10;
/// An upper bound on the heap bytes of one tensor's or one autograd node's own fields.
constexpr int64_t kMostOverhead = 2 << 10;

}  // namespace

void Search::Tally::add(int64_t change) {
  ++steps;
  (change > 0 ? up : down) += std::abs(change);
}

bool Search::Tally::confirms(double rate) const {
  constexpr int64_t kLeastSteps = 3;
  return steps >= kLeastSteps && up > 4 * down &&
         static_cast<double>(up - down) >= rate * static_cast<double>(steps) / 2;
}

Search::Search(int64_t step, int scale, int64_t began, bool is_thorough, Locate locate)
    : scale_(scale),
      began_(began),
      first_step_(step + 1),
      spacing_(step <= kLastEarlyStep ? (kFirstVerdict - first_step_) / 2 : kSpacing << scale),
      is_thorough_(is_thorough),
      tracer_(locate) {}

bool Search::is_census_step(int64_t step) const {
  return step == first_step_ || step == middle_step() || step == last_step() ||
         (step == far_step() && !far_.empty());
}

void Search::begin_step(int64_t step) {
  sequence_ = next_sequence();
  is_traced_ = is_thorough_;
  for (int64_t soon = step; soon <= step + kSpacing; ++soon) {
    is_traced_ |= is_census_step(soon);
  }
  tracer_.begin_step(is_traced_);
}

bool Search::end_step(int64_t step) {
  is_familiar_ = tracer_.end_step() && step > first_step_;
  return is_traced_;
}

bool Search::advance(int64_t step, const Reading& level, Gauges& gauges, Objects& objects) {
  const Reading change = level - std::exchange(last_level_, level);
  if (is_familiar_) {
    heap_.add(change[Gauge::Heap]);
    resident_.add(change[Gauge::Resident]);
  }
  if (!is_census_step(step)) {
    return false;
  }
  if (step == first_step_) {
    first_ = survey(step, level, gauges, objects, false);
  } else if (step == middle_step()) {
    middle_ = survey(step, level, gauges, objects, false);
    if (const Rest rest = rest_between(first_, middle_);
        rest.has_tensors() || native_rate(rest) > 0) {
      objects.collect_garbage();
      far_.push_back(survey(step, level, gauges, objects, true));
    }
  } else if (step == far_step()) {
    far_.push_back(survey(step, level, gauges, objects, true));
  } else {
    conclude(step, level, gauges, objects);
  }
  taker_.reset();
  return true;
}

Search::Survey Search::survey(int64_t step, const Reading& level, Gauges& gauges, Objects& objects,
                              bool goes_far) {
  Survey survey{{step}, level};
  objects.walk(taker_.emplace(tracer_.origins(), sequence_), goes_far);
  survey.census = taker_->finish();
  const Weight& total = survey.census.total;
  survey.unreached = gauges.read(false);
  survey.unreached[Gauge::HostBytes] -= total[Held::HostBytes] - total[Held::ForeignBytes];
  survey.unreached[Gauge::DeviceBytes] -= total[Held::DeviceBytes];
  survey.unreached[Gauge::HostAllocations] -= survey.census.counted_allocations;
  return survey;
}

Search::Rest Search::rest_between(const Survey& before, const Survey& after) {
  const auto rate = [&](int64_t gain) {
    return static_cast<double>(gain) / static_cast<double>(after.step - before.step);
  };
  const Reading unreached = after.unreached - before.unreached;
  const Reading level = after.level - before.level;
  const Weight held = after.census.total - before.census.total;
  const int64_t explained =
      std::max<int64_t>(held[Held::ObjectBytes] + held[Held::ForeignBytes] +
                            kMostOverhead * (held[Held::Nodes] + held[Held::Tensors]),
                        0);
  // The sizes of objects are estimates, so a gain counts only if it is over twice what they
  // explain.
  const auto beyond = [&](int64_t gain) { return gain > 2 * explained ? gain - explained : 0; };
  return {
      .allocations = rate(unreached[Gauge::HostAllocations] + unreached[Gauge::DeviceAllocations]),
      .host = rate(unreached[Gauge::HostBytes]),
      .device = rate(unreached[Gauge::DeviceBytes]),
      // `Heap` alone also rises when tensors outside malloc shrink.
      .heap = rate(beyond(std::min(level[Gauge::Heap], level[Gauge::WholeHeap]))),
      // `Resident` alone also rises while the pages of an existing buffer are first touched.
      .resident = rate(beyond(std::min(level[Gauge::Resident], level[Gauge::Mapped]))),
  };
}

double Search::native_rate(const Rest& rest) const {
  const auto age = static_cast<double>(last_step() - began_);
  const auto judge = [&](double rate, double least_rate, double least_bytes, const Tally& tally) {
    const bool is_large = rate >= least_rate && rate * age >= least_bytes;
    return is_large && (tally.confirms(rate) || is_urgent(rate, free_bytes(at::kCPU))) ? rate : 0;
  };
  return judge(rest.heap, kLeastHeapRate, kLeastHeapBytes, heap_) +
         judge(rest.resident, kLeastResidentRate, kLeastResidentBytes, resident_);
}

bool Search::is_urgent(double rate, int64_t free) const {
  // The next verdict comes when the growth is twice as old.
  return 2 * rate * static_cast<double>(last_step() - began_) >= static_cast<double>(free);
}

void Search::conclude(int64_t step, const Reading& level, Gauges& gauges, Objects& objects) {
  const bool goes_far = !far_.empty();
  Reading freed;
  if (goes_far) {
    freed = gauges.read(true);
    objects.collect_garbage();
    freed -= gauges.read(true);
  }
  const Survey last = survey(step, level - freed, gauges, objects, goes_far);
  const Origins& origins = taker_.value().origins();
  growths_ = compare(first_, middle_, last, false, origins);
  if (goes_far) {
    std::ranges::move(compare(far_.at(0), far_.at(1), last, true, origins),
                      std::back_inserter(growths_));
    const Rest first = rest_between(first_, middle_);
    const Rest second = rest_between(far_[0], last);
    add_garbage(freed, first);
    if (second.has_tensors() && is_steady(first.allocations, second.allocations)) {
      add_unreached(second, last.census);
    } else if (is_steady(native_rate(first), native_rate(second))) {
      growths_.push_back({.kind = Kind::Native, .bytes_per_step = native_rate(second)});
    }
  }
  std::erase_if(growths_, [&](const Growth& growth) {
    const double bytes = growth.bytes_per_step * static_cast<double>(step - began_);
    return bytes <= 0 || (growth.kind == Kind::Objects && bytes < kLeastObjectBytes);
  });
  for (Growth& growth : growths_) {
    const int64_t free = free_bytes(growth.device);
    growth.steps_left = std::llround(static_cast<double>(free) / growth.bytes_per_step);
    growth.is_urgent = is_urgent(growth.bytes_per_step, free);
  }
}

void Search::add_garbage(const Reading& freed, const Rest& first) {
  const auto rate = [&](Gauge gauge) {
    return static_cast<double>(freed[gauge]) / static_cast<double>(spacing_);
  };
  if (is_steady(first.device, rate(Gauge::DeviceBytes))) {
    growths_.push_back({.kind = Kind::Garbage,
                        .bytes_per_step = rate(Gauge::DeviceBytes),
                        .device = fullest_accelerator().value_or(at::kCPU)});
  } else if (const double host = rate(Gauge::HostBytes) + rate(Gauge::Heap);
             is_steady(std::max(first.host, 0.0) + native_rate(first), host)) {
    growths_.push_back({.kind = Kind::Garbage, .bytes_per_step = host});
  }
}

void Search::add_unreached(const Rest& rest, const Census& census) {
  const CensusTaker& taker = taker_.value();
  std::vector<const Origin*> survivors;
  std::vector<const Origin*> grads;
  for (const auto& [storage, origin] : taker.origins()) {
    if (origin.bytes > 0 && !origin.is_fresh && !taker.has_reached(storage)) {
      (origin.is_grad_with_graph ? grads : survivors).push_back(&origin);
    }
  }
  const Origin origin = main_origin(grads.empty() ? survivors : grads);
  const bool is_on_device = rest.device > 0;
  const double rate = is_on_device ? rest.device : rest.host;
  at::Device device = at::kCPU;
  if (is_on_device) {
    device = origin.device.is_cpu() ? fullest_accelerator().value_or(at::kCPU) : origin.device;
  }

  // A census cannot see the tensors that autograd nodes save. If graphs are growing, charge the
  // unreached bytes to them, in proportion to their nodes.
  double nodes = 0;
  for (const Growth& growth : growths_) {
    nodes += growth.nodes_per_step;
  }
  for (Growth& growth : growths_) {
    if (growth.nodes_per_step > 0) {
      const double own = std::exchange(growth.device, device) == device ? growth.bytes_per_step : 0;
      growth.bytes_per_step = own + rate * growth.nodes_per_step / nodes;
    }
  }
  if (nodes == 0) {
    growths_.push_back({
        .kind = Kind::Unreached,
        .path = path_to_grad(census, taker.origins(), origin.where),
        .bytes_per_step = rate,
        .device = device,
        .where = origin.where,
        .is_open_ended = !grads.empty() || !survivors.empty(),
        .has_grad_with_graph = !grads.empty(),
    });
  }
}

}  // namespace wholebatch::watch
