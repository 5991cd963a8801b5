#include "ir/rule.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace wholebatch::ir {
namespace {

Cut find_cut(const Rule& rule, std::vector<Place> Factor::* side, size_t tensor, Layout layout) {
  for (size_t index = 0; layout && index < rule.factors.size(); ++index) {
    const Factor& factor = rule.factors[index];
    const Place place = (factor.*side)[tensor];
    if (place.dim != layout.dim || layout.inner % place.inner != 0) {
      continue;
    }
    const int64_t inner = layout.inner / place.inner;
    if (factor.slides) {
      if (inner == 1 && layout.rows == place.length) {
        return {static_cast<int32_t>(index), static_cast<int32_t>(factor.size), 1};
      }
    } else if (factor.is_ordered ? factor.size == inner * layout.rows
                                 : factor.size % (inner * layout.rows) == 0) {
      return {static_cast<int32_t>(index), layout.rows, inner};
    }
  }
  return {};
}

Layout layout_at(const Factor& factor, Place place, Cut cut) {
  const int32_t rows = factor.slides ? static_cast<int32_t>(place.length) : cut.rows;
  return place ? Layout{place.dim, rows, cut.inner * place.inner} : Layout{};
}

// Note [Addresses as digits]
// Write the byte address of an element of the dense base as a mixed-radix number. A factor is a
// digit of that number, with the weights from `low` up to `high`. It passes through a view if one
// dimension of the view counts exactly that digit, and nothing else can carry into it: all other
// steps are either multiples of `high`, or together stay below `low`.
bool digit_is_isolated(const Geometry& view, int counting_dim, int64_t low, int64_t high) {
  int64_t below = view.offset * view.itemsize % high + view.itemsize;
  for (int dim = 0; dim < view.rank(); ++dim) {
    const int64_t step = view.strides[dim] * view.itemsize;
    if (dim == counting_dim) {
      below += low - step;
    } else if (step % high != 0) {
      below += (view.sizes[dim] - 1) * step;
    }
  }
  return below <= low;
}

std::string to_string(Place place, const char* absent) {
  if (!place) {
    return absent;
  }
  return std::to_string(place.dim) + (place.inner == 1 ? "" : "*" + std::to_string(place.inner));
}

}  // namespace

// See Note [Halos].
Rows Factor::rows_at(Place place, Rows piece) const {
  return slides ? Rows{piece.begin * place.step, place.length - (size - piece.count) * place.step}
                : piece;
}

Rows Factor::piece_for(Place place, Rows rows) const {
  if (!slides) {
    return rows;
  }
  const int64_t least = std::min(size, halo + 1);
  const int64_t begin = std::clamp<int64_t>(rows.begin / place.step - halo, 0, size - least);
  const int64_t end = size - (place.length - rows.end()) / place.step + halo;
  return {begin, std::clamp(end, begin + least, size) - begin};
}

Cut Rule::cut_for_operand(size_t operand, Layout layout) const {
  return find_cut(*this, &Factor::operands, operand, layout);
}

Cut Rule::cut_for_result(size_t result, Layout layout) const {
  return find_cut(*this, &Factor::results, result, layout);
}

Layout Rule::operand_layout(size_t operand, Cut cut) const {
  return cut ? layout_at(factors[cut.dim], factors[cut.dim].operands[operand], cut) : Layout{};
}

Layout Rule::result_layout(size_t result, Cut cut) const {
  return cut ? layout_at(factors[cut.dim], factors[cut.dim].results[result], cut) : Layout{};
}

Rule view_rule(const Geometry& base, const Geometry& view) {
  Rule rule{{}, {Combiner::None}};
  for (int to = 0; to < view.rank() && view.numel() > 0; ++to) {
    const int64_t view_step = view.strides[to] * view.itemsize;
    for (int from = 0; from < base.rank() && view_step > 0; ++from) {
      const int64_t base_step = base.strides[from] * base.itemsize;
      if (base.sizes[from] < 2) {
        continue;
      }
      // See Note [Addresses as digits].
      const int64_t high = std::gcd(view_step * view.sizes[to], base_step * base.sizes[from]);
      if (high % view_step != 0 || high % base_step != 0) {
        continue;
      }
      int64_t low = std::lcm(view_step, base_step);
      if (low < high && digit_is_isolated(view, to, low, high)) {
        rule.factors.push_back({high / low, {{from, low / base_step}}, {{to, low / view_step}}});
      }
    }
  }
  return rule;
}

Rule scatter_rule(const Geometry& base, const Geometry& view) {
  Rule rule = view_rule(base, view);
  for (Factor& factor : rule.factors) {
    factor.operands.push_back(factor.results[0]);
    factor.results[0] = factor.operands[0];
  }
  return rule;
}

std::string to_string(const Rule& rule) {
  static constexpr std::array kNames{"-",   "sum",       "product", "max",
                                     "min", "logsumexp", "moments", "exponentials"};
  std::string text;
  for (const Factor& factor : rule.factors) {
    text += std::to_string(factor.size) + (factor.is_ordered ? " in order" : "") +
            (factor.side == Factor::Side::Table ? " rows of a table" : "") +
            (factor.slides ? " with a halo of " + std::to_string(factor.halo) : "") + ":";
    for (size_t i = 0; i < factor.operands.size(); ++i) {
      text += (i == 0 ? " " : ",") + to_string(factor.operands[i], "-");
    }
    text += " ->";
    for (size_t i = 0; i < factor.results.size(); ++i) {
      const char* combiner = kNames.at(static_cast<size_t>(rule.combiners[i]));
      text += (i == 0 ? " " : ",") + to_string(factor.results[i], combiner);
    }
    text += '\n';
  }
  return text;
}

}  // namespace wholebatch::ir
