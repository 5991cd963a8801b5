#include "passes/pipeline.h"

#include "ir/verify.h"
#include "passes/axes.h"
#include "passes/ties.h"

namespace wholebatch::passes {

CutGraph run_passes(const Graph& graph, const Strategy& strategy, const Dialect& dialect) {
  const char* other = strategy.marks.empty() ? "uncut\n" : "along another axis\n";
  const char* along = strategy.is_batch ? "along the batch\n" : other;
  const auto after = [&](std::string_view pass, const auto& result) {
    dump(pass, [&] { return along + to_string(result, dialect.lines); });
    if (should_verify()) {
      verify(result);
    }
  };

  Graph expanded = expand(graph, strategy.marks, strategy.slides);
  after("expand", expanded);

  auto fused =
      std::make_unique<const Graph>(fuse(std::move(expanded), dialect.fuser, strategy.slides));
  after("fuse", *fused);

  Cuts cuts(*fused);
  cuts.follow_marks(strategy.slides, strategy.is_batch);
  after("follow", cuts);

  const bool has_further_axes = strategy.cuts_the_rest && cut_the_rest(cuts);
  after("axes", cuts);

  cuts.gather_early(/*computing=*/!strategy.is_batch);
  after("gather", cuts);

  const bool cuts_alike = strategy.cuts_alike && dialect.repeats_bits;
  const bool must_cut_alike = cuts_alike && may_have_ties(cuts);
  const bool has_pins = !cuts_alike && protect_ties(cuts);
  after("ties", cuts);

  return {std::move(fused), std::move(cuts), has_further_axes, has_pins, must_cut_alike};
}

}  // namespace wholebatch::passes
