#pragma once

// The search for a plan of one graph.
//
// Note [Candidates]
// A candidate is a way to cut the graph, with the moves that it may use. They come in two tiers.
//
//   1. Nothing is cut, or else the user's batch is.
//   2. Whole values are made again, sweeps nest, and axes that nobody has marked are cut. Where
//      copies of weights or accumulators are large, each of these also comes in lean forms, with
//      local values and with sweeps that end between layers.
//
// The second tier is dearer to search, and its costs are less certain. So its plans carry a price,
// and it is not searched at all where the first tier does better than that price alone. The
// candidates do not depend on the budget. See Note [Ladder of capacities].

#include <map>
#include <memory>
#include <optional>
#include <random>

#include "passes/pieces.h"
#include "plan/assemble.h"
#include "plan/ladder.h"

namespace wholebatch::plan {

/// Lean forms are tried where they could save this much.
inline constexpr int64_t kLeastLeanBytes = 1 << 17;

class Search {
 public:
  /// All must outlive it. The limits' bytes are not read.
  Search(const Graph& graph, const Limits& limits, const passes::Dialect& dialect,
         passes::Pieces& pieces, int depth = 0, bool is_fine = true);
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;
  ~Search();

  /// The peak if every op runs whole and once.
  int64_t unsplit_bytes() { return (unsplit_ ? *unsplit_ : unsplit()).peak_bytes; }
  std::optional<Plan> cheapest(int64_t bytes);
  /// The plan that needs the least.
  Plan floor();
  /// See Trial::seed.
  std::optional<Plan> at_random(int64_t bytes, std::mt19937_64& random);

 private:
  struct Candidate;
  struct Row;

  const Plan& unsplit();
  /// Micro-batches that are fixed at all rows stand for the plan that cuts nothing.
  bool cuts_batch() const {
    return depth_ == 0 && (!limits_.fixed || limits_.fixed->empty() || !may_run_whole_);
  }
  /// Nothing if the strategy cannot be used, or adds nothing.
  std::optional<passes::CutGraph> cut_by(const passes::Strategy& strategy) const;
  std::unique_ptr<Candidate> make_candidate(const passes::CutGraph& cut, Moves moves, bool nests,
                                            Form form) const;
  void add_lean_forms(const passes::CutGraph& cut, Moves moves, bool nests, bool divides);
  Candidate& batch();
  std::vector<std::unique_ptr<Candidate>>& second_tier();
  double second_tier_cost();

  void climb_down(Candidate& candidate, const Limits& limits, double price,
                  std::optional<Plan>& best);
  void climb_up(Candidate& candidate, std::optional<Plan>& best);
  std::optional<Plan> try_rung(Candidate& candidate, size_t rung, const Retainer::Choice& choice,
                               const Limits& limits, const Goal& goal);
  Row& row_of(Candidate& candidate, const Script& script);
  std::shared_ptr<const Body> body_of(Row& row, std::optional<int64_t> bytes);

  const Graph& graph_;
  Limits limits_;
  const passes::Dialect& dialect_;
  /// A body has been fused already.
  passes::Dialect body_dialect_;
  passes::Pieces& pieces_;
  int depth_;
  bool is_fine_;
  int64_t batch_rows_;
  bool may_run_whole_;
  /// Once it is found too large, only its peak is kept.
  std::optional<Plan> unsplit_;
  double plain_cost_ = 0;
  std::unique_ptr<Candidate> batch_;
  std::optional<std::vector<std::unique_ptr<Candidate>>> second_tier_;
};

}  // namespace wholebatch::plan
