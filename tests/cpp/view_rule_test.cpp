#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "ir/rule.h"
#include "testing.h"

namespace wholebatch::testing {
namespace {

using ir::contiguous;
using ir::Geometry;
using ir::Layout;

std::string rule_text(const ir::Shape& base, ir::Shape sizes, ir::Shape strides,
                      int64_t offset = 0) {
  return to_string(
      ir::view_rule(contiguous(base, 4), {std::move(sizes), std::move(strides), offset, 4}));
}

TEST(a_reshape_keeps_the_factors_that_both_shapes_have) {
  expect_text(rule_text({20, 3}, {4, 5, 3}, {15, 3, 1}), "4: 0*5 -> 0\n5: 0 -> 1\n3: 1 -> 2\n");
  expect_text(rule_text({6, 4}, {4, 6}, {6, 1}), "2: 0*3 -> 0*2\n2: 1 -> 1\n");
}

TEST(a_slice_keeps_the_other_dimensions) {
  expect_text(rule_text({7, 5}, {7, 2}, {5, 1}, 3), "7: 0 -> 0\n");
  expect_text(rule_text({7, 5}, {6, 5}, {5, 1}, 5), "5: 1 -> 1\n");
}

TEST(one_half_of_a_concatenation_keeps_its_rows) {
  expect_text(rule_text({14, 5}, {7, 5}, {5, 1}, 35), "7: 0 -> 0\n5: 1 -> 1\n");
}

TEST(a_diagonal_keeps_nothing) { expect_text(rule_text({5, 5}, {5}, {6}), ""); }

/// Calls `visit(index)` for each element of a shape.
template <class Visit>
void for_each_index(const ir::Shape& sizes, Visit visit) {
  ir::Shape index(sizes.size());
  for (int64_t left = contiguous(sizes, 1).numel(); left > 0; --left) {
    visit(index);
    for (size_t dim = sizes.size(); dim-- > 0;) {
      index[dim] = (index[dim] + 1) % sizes[dim];
      if (index[dim] > 0) {
        break;
      }
    }
  }
}

int64_t address(const Geometry& geometry, const ir::Shape& index) {
  return std::inner_product(index.begin(), index.end(), geometry.strides.begin(), geometry.offset);
}

/// The addresses in the full tensor of the elements of a micro-batch, by their own addresses.
template <class Visit>
void for_each_in_piece(const Geometry& full, Layout layout, int64_t begin, int64_t count,
                       Visit visit) {
  const Geometry piece = full.piece(layout, count);
  for_each_index(piece.sizes, [&](ir::Shape index) {
    const int64_t own = address(piece, index);
    const int64_t at = index[layout.dim];
    const int64_t row = at / layout.inner % count + begin;
    index[layout.dim] =
        (at / layout.inner / count * layout.rows + row) * layout.inner + at % layout.inner;
    visit(own, address(full, index));
  });
}

TEST(every_factor_of_a_random_view_shows_the_right_elements_of_a_micro_batch) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed): it
                           // is meant to repeat
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  constexpr std::array<int64_t, 12> kStrides{0, 1, 1, 2, 3, 4, 6, 8, 12, 16, 24, 36};
  int checked = 0;
  for (int trial = 0; trial < 40000; ++trial) {
    Geometry base = contiguous({1 + below(6), 1 + below(6), 1 + below(6)}, 4);
    const int64_t swapped = below(3);
    std::swap(base.sizes[0], base.sizes[swapped]);
    std::swap(base.strides[0], base.strides[swapped]);
    Geometry view{{}, {}, below(2) * below(40), 4};
    for (int64_t rank = 1 + below(3); rank > 0; --rank) {
      view.sizes.push_back(1 + below(8));
      view.strides.push_back(kStrides.at(below(kStrides.size())));
    }
    if (!base.span().contains(view.span())) {
      continue;
    }
    const ir::Rule rule = ir::view_rule(base, view);
    for (int32_t index = 0; index < std::ssize(rule.factors); ++index) {
      const int64_t size = rule.factors[index].size;
      const auto rows =
          static_cast<int32_t>(size % 2 == 0 && size > 2 && below(2) == 0 ? size / 2 : size);
      const ir::Cut cut{index, rows, below(2) == 0 ? 1 : size / rows};
      const int64_t begin = below(rows);
      const int64_t count = 1 + below(rows - begin);
      std::vector<int64_t> memory(base.numel() / rows * count);
      for_each_in_piece(base, rule.operand_layout(0, cut), begin, count,
                        [&](int64_t own, int64_t full) { memory.at(own) = full; });
      for_each_in_piece(view, rule.result_layout(0, cut), begin, count,
                        [&](int64_t own, int64_t full) {
                          expect(memory.at(own) == full, "trial " + std::to_string(trial));
                        });
      ++checked;
    }
  }
  expect(checked > 2000, std::to_string(checked));
}

}  // namespace
}  // namespace wholebatch::testing
