#include "passes/axes.h"

#include <algorithm>
#include <map>
#include <optional>

#include "passes/rewrite.h"

namespace wholebatch::passes {
namespace {

/// The search starts from this many shapes, and follows at most this many axes.
constexpr size_t kShapes = 4;
constexpr size_t kSeeds = 40;
/// It keeps this many, which leave at most this many times the best one's bytes whole.
constexpr size_t kAxes = 3;
constexpr double kWorseThanBest = 3;
/// An axis must bring the whole bytes down to this share.
constexpr double kWorthCutting = 0.85;
constexpr int kFurtherAxes = 4;
/// Smaller values are not worth a sweep.
constexpr int64_t kLeastBytes = 1 << 14;

struct Seed {
  ValueId value = kNone;
  Layout layout;

  bool operator==(const Seed&) const = default;
};

/// The values of one shape.
struct Family {
  std::vector<ValueId> values;
  int64_t bytes = 0;
};

/// Of the values that are computed whole, the families with the most bytes, and that of the largest
/// value.
std::vector<Family> largest_families(const Cuts& cuts) {
  const Graph& graph = cuts.graph();
  std::vector<bool> is_root(graph.value_count());
  std::ranges::for_each(graph.roots, [&](ValueId id) { is_root[id] = true; });
  std::map<Shape, Family> by_shape;
  for (ValueId id = 0; id < graph.value_count(); ++id) {
    const Node& node = graph.node(graph.value(id).node);
    if (node.kind == Node::Kind::Call && !node.is_view() && !cuts.cut(graph.value(id).node) &&
        node.signature->patch_bytes == 0 && !cuts.copies_weights(graph.value(id).node) &&
        !is_root[id] && graph.bytes(id) >= kLeastBytes) {
      Family& family = by_shape[graph.type(id).geometry.sizes];
      family.values.push_back(id);
      family.bytes += graph.bytes(id);
    }
  }
  std::vector<Family> families;
  families.reserve(by_shape.size());
  for (auto& [sizes, family] : by_shape) {
    families.push_back(std::move(family));
  }
  std::ranges::stable_sort(families, std::greater<>(), &Family::bytes);
  if (families.size() > kShapes) {
    const auto last = families.begin() + kShapes - 1;
    std::iter_swap(last,
                   std::ranges::max_element(last, families.end(), {}, [&](const auto& family) {
                     return graph.bytes(family.values[0]);
                   }));
    families.resize(kShapes);
  }
  return families;
}

std::vector<Layout> layouts_of(const Shape& sizes) {
  std::vector<Layout> layouts;
  for (int32_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (1 < sizes[dim] && sizes[dim] <= INT32_MAX) {
      layouts.push_back({dim, static_cast<int32_t>(sizes[dim]), 1});
    }
  }
  return layouts;
}

class BackTracer {
 public:
  BackTracer(const Graph& graph, Seed seed) : graph_(graph), wanted_{{seed.value, seed.layout}} {
    while (!wanted_.empty()) {
      const auto entry = wanted_.extract(std::prev(wanted_.end()));
      if (!pass_on({entry.key(), entry.mapped()})) {
        marks[entry.key()] = {entry.mapped(), Layout{}};
      }
    }
  }

  Marks marks;
  /// Where the axis stopped at a dimension that is several axes in one, as [B*T,C] is: its parts.
  std::vector<Seed> parts;

 private:
  /// Returns whether an operand has the axis.
  bool pass_on(Seed seed) {
    const Value& value = graph_.value(seed.value);
    const Node& node = graph_.node(value.node);
    if (node.kind != Node::Kind::Call) {
      return false;
    }
    const Rule& rule = node.signature->rule;
    const Cut cut = rule.cut_for_result(value.result, seed.layout);
    if (!cut && note_parts(seed, rule)) {
      return false;
    }
    bool passed = false;
    for (size_t i = 0; const ValueId operand : graph_.operands(value.node)) {
      const Layout layout = cut ? rule.operand_layout(i, cut) : guess(seed, operand);
      if (layout) {
        wanted_.try_emplace(operand, layout);
        passed = true;
      }
      ++i;
    }
    return passed;
  }

  Layout guess(Seed seed, ValueId operand) const {
    const Shape& from = graph_.type(seed.value).geometry.sizes;
    const Shape& to = graph_.type(operand).geometry.sizes;
    const bool is_like = from.size() == to.size() && to[seed.layout.dim] >= seed.layout.rows;
    return is_like ? guess_layout(from, seed.layout, to) : Layout{};
  }

  bool note_parts(Seed seed, const Rule& rule) {
    const size_t before = parts.size();
    for (const Factor& factor : rule.factors) {
      const Place place = factor.results[graph_.value(seed.value).result];
      if (place.dim == seed.layout.dim && !factor.slides && 1 < factor.size &&
          factor.size < seed.layout.rows) {
        parts.push_back({seed.value, {place.dim, static_cast<int32_t>(factor.size), place.inner}});
      }
    }
    return parts.size() > before;
  }

  const Graph& graph_;
  std::map<ValueId, Layout> wanted_;
};

struct Merit {
  int64_t whole_bytes = 0;
  bool slides = false;
};

/// Nothing if the axis cannot be used.
std::optional<Merit> merit_of(const Graph& graph, const Marks& marks) {
  const Graph expanded = expand(graph, marks, /*slides=*/true);
  Cuts cuts(expanded);
  cuts.follow_marks(/*slides=*/true, /*is_batch=*/false);
  cuts.gather_early(/*computing=*/true);
  const bool slides = std::ranges::any_of(expanded.nodes(), [&](NodeId id) {
    return expanded.node(id).signature->rule.slides(cuts.cut(id));
  });
  return cuts.respects_opaque() ? std::optional(Merit{cuts.whole_bytes(), slides}) : std::nullopt;
}

}  // namespace

Marks trace_back(const Graph& graph, ValueId id, Layout layout) {
  return BackTracer(graph, {id, layout}).marks;
}

std::vector<Marks> find_axes(const Graph& graph) {
  const Cuts none(graph);
  std::vector<Seed> seeds;
  for (const Family& family : largest_families(none)) {
    for (const Layout layout : layouts_of(graph.type(family.values[0]).geometry.sizes)) {
      seeds.push_back({family.values[0], layout});
    }
  }
  const auto bar = static_cast<int64_t>(kWorthCutting * static_cast<double>(none.whole_bytes()));
  std::vector<Marks> tried;
  // Two that leave the same bytes are taken for one. Each has its index, and whether it slides.
  std::map<int64_t, std::pair<size_t, bool>> by_bytes;
  for (size_t next = 0; next < std::min(seeds.size(), kSeeds); ++next) {
    BackTracer traced(graph, seeds[next]);
    for (const Seed part : traced.parts) {
      if (std::ranges::find(seeds, part) == seeds.end()) {
        seeds.push_back(part);
      }
    }
    if (std::ranges::find(tried, traced.marks) == tried.end()) {
      tried.push_back(std::move(traced.marks));
      if (const auto merit = merit_of(graph, tried.back()); merit && merit->whole_bytes < bar) {
        by_bytes.try_emplace(merit->whole_bytes, tried.size() - 1, merit->slides);
      }
    }
  }
  std::vector<Marks> best;
  // Halos cost time that the bytes do not show, so one axis without them is taken in any case.
  bool all_slide = true;
  for (const auto& [bytes, axis] : by_bytes) {
    const auto [index, slides] = axis;
    const auto least = static_cast<double>(by_bytes.begin()->first);
    if ((best.size() < kAxes || (all_slide && !slides)) &&
        static_cast<double>(bytes) <= kWorseThanBest * least) {
      best.push_back(std::move(tried[index]));
      all_slide &= slides;
    }
  }
  return best;
}

bool cut_the_rest(Cuts& cuts) {
  for (int added = 0; added < kFurtherAxes; ++added) {
    const auto before = static_cast<double>(cuts.whole_bytes());
    auto bar = static_cast<int64_t>(kWorthCutting * before);
    std::optional<Cuts> best;
    for (const Family& family : largest_families(cuts)) {
      // A region has other shapes too, so a family may be smaller than what it saves.
      if (2 * static_cast<double>(family.bytes) < (1 - kWorthCutting) * before) {
        continue;
      }
      for (const Layout layout : layouts_of(cuts.graph().type(family.values[0]).geometry.sizes)) {
        Cuts trial = cuts;
        trial.add_axis(family.values, layout);
        if (const int64_t bytes = trial.whole_bytes(); bytes < bar && trial.respects_opaque()) {
          bar = bytes;
          best = std::move(trial);
        }
      }
    }
    if (!best) {
      return added > 0;
    }
    cuts = std::move(*best);
  }
  return true;
}

}  // namespace wholebatch::passes
