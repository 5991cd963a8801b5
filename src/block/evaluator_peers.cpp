// Evaluations in a block with `batch_across`. Shared values are computed together, from the union
// of what the processes want, and then private ones alone. See Note [Shared and private values].

#include "block/evaluator.h"
#include "block/peers.h"

namespace wholebatch {
namespace {

using Values = Evaluator::Values;

struct Sorted {
  Values shared;
  Values own;
};

template <class IsShared>
Sorted sort_out(const Values& ids, IsShared is_shared) {
  Sorted sorted;
  std::ranges::partition_copy(ids, std::back_inserter(sorted.shared),
                              std::back_inserter(sorted.own), is_shared);
  return sorted;
}

/// Computed values, to be handed out once each.
class Results {
 public:
  void add(const Values& values, std::vector<at::Tensor> data) {
    for (size_t i = 0; i < data.size(); ++i) {
      data_.emplace(values[i], std::move(data[i]));
    }
  }

  std::vector<at::Tensor> take(const Values& values) && {
    std::vector<at::Tensor> data;
    for (const ir::ValueId id : values) {
      data.push_back(std::move(data_.extract(id).mapped()));
    }
    return data;
  }

 private:
  std::multimap<ir::ValueId, at::Tensor> data_;
};

}  // namespace

bool Evaluator::is_spread(const Values& roots, std::span<const ir::NodeId> effects) const {
  return peers_ != nullptr &&
         (std::ranges::any_of(roots, [&](ir::ValueId id) { return is_shared(trace_, id); }) ||
          std::ranges::any_of(effects,
                              [&](ir::NodeId id) { return is_shared_node(trace_, id); }));
}

std::vector<at::Tensor> Evaluator::read_with_peers(const Values& values, const std::string& cause,
                                                   const std::function<Values()>& due) {
  const Sorted sorted = sort_out(values, [&](ir::ValueId id) { return is_shared(trace_, id); });
  Results results;
  if (!sorted.shared.empty()) {
    peers_->meetings().announcing([&] {
      auto unions =
          peers_->unite(dist::Topic::Read, sorted.shared, {values_of(storages_.live()), due()});
      // The private values may be views that no storage holds, and must outlast this read.
      wanted_ = std::move(unions[0]);
      wanted_.insert(wanted_.end(), sorted.own.begin(), sorted.own.end());
      results.add(sorted.shared, read_and_hold(sorted.shared, cause, [&] { return unions[1]; }));
    });
  }
  if (!sorted.own.empty()) {
    Evaluation evaluation = prepare(sorted.own, {});
    results.add(sorted.own, run(evaluation, cause));
  }
  return std::move(results).take(values);
}

Evaluator::Outcome Evaluator::finish_with_peers(const std::vector<Values>& choices, bool rehearse) {
  const Sorted effects =
      sort_out(trace_.effects(), [&](ir::NodeId id) { return is_shared_node(trace_, id); });
  const std::vector<Values> unions = peers_->unite(dist::Topic::Exit, {}, choices);
  wanted_ = unions[0];
  // Each choice that is tried costs a meeting.
  std::vector<Values> distinct;
  std::ranges::unique_copy(unions, std::back_inserter(distinct));
  Outcome outcome = finish_first(distinct, effects.shared, rehearse);
  const Values& chosen = distinct[outcome.choice];
  Results results;
  results.add(chosen, std::move(outcome.data));
  size_t choice = std::ranges::find(unions, chosen) - unions.begin();

  std::vector<Values> own;
  for (const Values& values : std::span(choices).subspan(choice)) {
    own.push_back(sort_out(values, [&](ir::ValueId id) { return is_shared(trace_, id); }).own);
  }
  if (!own[0].empty() || !effects.own.empty()) {
    outcome = finish_first(own, effects.own, rehearse);
    results.add(own[outcome.choice], std::move(outcome.data));
    choice += outcome.choice;
  }
  return {choice, std::move(results).take(rehearse ? Values() : choices[choice])};
}

}  // namespace wholebatch
