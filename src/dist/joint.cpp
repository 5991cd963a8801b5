#include "dist/joint.h"

#include <map>

namespace wholebatch::dist {
namespace {

using Values = Peers::Values;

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

std::vector<at::Tensor> read_jointly(Peers& peers, Evaluations& evaluations, const Values& values,
                                     const std::string& cause, const Values& live,
                                     const std::function<Values()>& due) {
  const Sorted sorted =
      sort_out(values, [&](ir::ValueId id) { return is_shared(peers.trace(), id); });
  Results results;
  if (!sorted.shared.empty()) {
    peers.meetings().announcing([&] {
      auto unions = peers.unite(Topic::Read, sorted.shared, {live, due()});
      // The private values may be views that no storage holds, and must outlast this read.
      peers.wanted() = std::move(unions[0]);
      peers.wanted().insert(peers.wanted().end(), sorted.own.begin(), sorted.own.end());
      results.add(sorted.shared,
                  evaluations.read_and_hold(sorted.shared, cause, [&] { return unions[1]; }));
    });
  }
  if (!sorted.own.empty()) {
    results.add(sorted.own, evaluations.read_once(sorted.own, cause));
  }
  return std::move(results).take(values);
}

Evaluations::Outcome finish_jointly(Peers& peers, Evaluations& evaluations,
                                    const std::vector<Values>& choices, bool rehearse) {
  const Sorted effects = sort_out(peers.trace().effects(),
                                  [&](ir::NodeId id) { return is_shared_node(peers.trace(), id); });
  const std::vector<Values> unions = peers.unite(Topic::Exit, {}, choices);
  peers.wanted() = unions[0];
  // Each choice that is tried costs a meeting.
  std::vector<Values> distinct;
  std::ranges::unique_copy(unions, std::back_inserter(distinct));
  auto outcome = evaluations.finish_first(distinct, effects.shared, rehearse);
  const Values& chosen = distinct[outcome.choice];
  Results results;
  results.add(chosen, std::move(outcome.data));
  size_t choice = std::ranges::find(unions, chosen) - unions.begin();

  std::vector<Values> own;
  for (const Values& values : std::span(choices).subspan(choice)) {
    own.push_back(
        sort_out(values, [&](ir::ValueId id) { return is_shared(peers.trace(), id); }).own);
  }
  if (!own[0].empty() || !effects.own.empty()) {
    outcome = evaluations.finish_first(own, effects.own, rehearse);
    results.add(own[outcome.choice], std::move(outcome.data));
    choice += outcome.choice;
  }
  return {choice, std::move(results).take(rehearse ? Values() : choices[choice])};
}

}  // namespace wholebatch::dist
