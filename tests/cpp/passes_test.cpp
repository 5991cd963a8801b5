#include <stdexcept>

#include "ir/verify.h"
#include "network.h"
#include "passes/axes.h"
#include "testing.h"

namespace wholebatch::testing {
namespace {

std::string text_after_passes(const ir::Graph& step, bool cuts_alike = true) {
  const passes::Strategy strategy{
      .marks = step.marks(), .is_batch = true, .cuts_alike = cuts_alike};
  return to_string(passes::run_passes(step, strategy, {}).cuts);
}

TEST(extraction_drops_what_no_root_needs_and_puts_the_leaves_first) {
  Network net(4);
  const ValueId hidden = net.map("first", {net.batch(2)}, 2);
  net.map("unused", {hidden, net.weight(9)}, 9);
  expect_text(to_string(net.step({net.map("second", {hidden, net.weight(3)}, 3)})),
              "%0[4, 2] 32 B = leaf  mark 4@0\n"
              "%1[1, 3] 12 B = leaf\n"
              "%2[4, 2] 32 B = first(%0)\n"
              "%3[4, 3] 48 B = second(%2, %1)\n"
              "return %3\n");
}

TEST(a_value_without_the_batch_is_cut_because_its_reader_is) {
  Network net(4);
  const ValueId masked = net.map("apply", {net.batch(2), net.map("mask", {}, 2)}, 2);
  expect_text(text_after_passes(net.step({net.sum("loss", {masked}, 1)})),
              "%0[4, 2] 32 B = leaf  mark 4@0\n"
              "%1[4, 2] 32 B = mask()  cut 4@0\n"
              "%2[4, 2] 32 B = apply(%0, %1)  cut 4@0\n"
              "%3[1, 1] 4 B = loss(%2)  cut partial\n"
              "return %3\n");
}

TEST(a_value_that_meets_its_maximum_is_gathered_unless_all_sweeps_cut_alike) {
  using Relation = ir::Signature::Relation;
  Network net(4);
  const ValueId hidden = net.map("layer", {net.batch(2)}, 2);
  const ValueId largest = net.relate(net.sum("max", {hidden}, 2), Relation::Selects);
  const ValueId hits = net.relate(net.map("eq", {hidden, largest}, 2), Relation::Compares);
  const ir::Graph step = net.step({net.sum("count", {hits}, 1)});
  expect(text_after_passes(step).find("gathers") == std::string::npos);
  expect_text(text_after_passes(step, /*cuts_alike=*/false),
              "%0[4, 2] 32 B = leaf  mark 4@0\n"
              "%1[4, 2] 32 B = layer(%0)  cut 4@0\n"
              "%2[1, 2] 8 B = max(%1)  cut partial, gathers %1\n"
              "%3[4, 2] 32 B = eq(%1, %2)  cut 4@0, gathers %1\n"
              "%4[1, 1] 4 B = count(%3)  cut partial\n"
              "return %4\n");
}

TEST(an_axis_that_nobody_marked_is_found_and_planned) {
  Network net(4096);
  const ValueId loss = net.sum("loss", {net.map("wide", {net.unmarked(2)}, 256)}, 1);
  const auto axes = passes::find_axes(net.step({loss}));
  expect(axes.size() == 1 && axes[0] == ir::Marks{{0, {ir::Layout{0, 4096, 1}, ir::Layout{}}}});
  const plan::Plan plan = net.plan({loss}, {.bytes = 1 << 20});
  expect_text(to_string(plan), "sweep 4096 by 820\n  run wide\n  reduce loss\nrun total\n");
}

TEST(two_batches_of_one_length_are_two_axes) {
  Network net(8);
  const ValueId first = net.sum("first", {net.batch(2)}, 1);
  const ValueId second = net.sum("second", {net.batch(2)}, 1);
  const plan::Plan plan = net.plan({first, second}, {.bytes = 1 << 20, .micro_batch = 2});
  expect(plan.sweeps.size() == 2 && plan.sweeps[0].axis != plan.sweeps[1].axis);
}

TEST(a_piece_of_a_strided_convolution_reaches_one_row_beyond_its_core) {
  // Nine rows give five, with a kernel of 3, a stride of 2 and a padding of 1.
  const ir::Place input{.dim = 0, .step = 2, .length = 9};
  const ir::Place output{.dim = 0, .step = 1, .length = 5};
  const ir::Factor factor{5, {input}, {output}, false, /*slides=*/true, /*halo=*/1};
  expect(factor.piece_for(output, {2, 1}) == ir::Rows{1, 3});
  expect(factor.rows_at(input, {1, 3}) == ir::Rows{2, 5});
  expect(factor.piece_for(output, {0, 1}) == ir::Rows{0, 2});
  expect(factor.rows_at(input, factor.piece_for(output, {4, 1})).end() == 9);
}

TEST(the_verifier_rejects_a_factor_that_does_not_fit_its_tensor) {
  const auto signature = std::make_shared<ir::Signature>();
  signature->results = {{.geometry = ir::contiguous({6}, 4)}};
  signature->rule = {{{4, {}, {{0, 1}}}}, {ir::Combiner::None}};
  ir::Graph graph;
  graph.add(*signature, {});
  std::string message;
  try {
    verify(graph);
  } catch (const std::logic_error& error) {
    message = error.what();
  }
  expect(message.find("does not fit result 0") != std::string::npos, message);
}

}  // namespace
}  // namespace wholebatch::testing
