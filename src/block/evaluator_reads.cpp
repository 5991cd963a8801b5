// What a read computes besides what it was asked for, and what of that is held.

#include <unordered_set>

#include "block/evaluator.h"
#include "block/spares.h"
#include "plan/cost.h"

namespace wholebatch {
namespace {

/// A read takes the rest of the pending work along if it is at least this share of it. That is
/// what makes `loss.item()` after `backward()` free, where it would cost a second forward pass.
constexpr double kShareWorthJoining = 0.15;
/// Once not everything fits, spares may take this share of the budget. An accelerator's allocator
/// cannot ask for them in time, so there they always leave as much for what runs at once.
constexpr int64_t kSpareShare = 4;

double work_of(const ir::Graph& graph) {
  double work = 0;
  for (const ir::NodeId id : graph.nodes()) {
    const ir::Node& node = graph.node(id);
    work += node.kind == ir::Node::Kind::Call ? plan::work_of(*node.signature) : 0;
  }
  return work;
}

Values joined(Values values, const Values& more) {
  std::unordered_set<ir::ValueId> seen(values.begin(), values.end());
  std::ranges::copy_if(more, std::back_inserter(values),
                       [&](ir::ValueId id) { return seen.insert(id).second; });
  return values;
}

/// In order, what a read of `roots` holds for good. The first of them are what it was asked for.
Values held_of(const Values& roots, size_t asked_for, const Values& holdable) {
  Values held = joined(holdable, {roots.begin() + static_cast<ptrdiff_t>(asked_for), roots.end()});
  std::ranges::sort(held);
  return held;
}

int64_t bytes_of(const ir::Graph& graph, const Values& values) {
  int64_t bytes = 0;
  std::ranges::for_each(values, [&](ir::ValueId id) { bytes += graph.bytes(id); });
  return bytes;
}

}  // namespace

std::vector<Values> Evaluator::choices_for(const Values& values, const passes::Extract& bare,
                                           const Values& holdable,
                                           const std::function<Values()>& due) {
  std::vector<Values> choices;
  const bool passes_over_data = trace_.has_batch() ? passes::most_rows(bare.graph) > 0
                                                   : bare.graph.node_count() > bare.leaf_count;
  if (passes_over_data && bare.leaf_count > 0) {
    if (const Values all = joined(values, due()); all.size() > values.size()) {
      const passes::Extract step = trace_.extract(all, {});
      if (work_of(bare.graph) >= kShareWorthJoining * work_of(step.graph)) {
        choices.push_back(joined(joined(all, holdable), held_.worth_holding(step, live())));
      }
    }
  }
  choices.push_back(joined(values, holdable));
  choices.push_back(values);
  choices.erase(std::ranges::unique(choices).begin(), choices.end());
  return choices;
}

std::vector<ir::NodeId> Evaluator::effects_within(const passes::Extract& step) {
  std::vector<ir::NodeId> within;
  const auto is_at_hand = [&](ir::ValueId id) {
    const ir::ValueId buffer = trace_.graph().buffer(id);
    return trace_.graph().value(buffer).is_known || step.new_values[buffer] != ir::kNone;
  };
  // Each process has checks of its own, so with peers they all wait for the end.
  std::ranges::copy_if(trace_.effects(), std::back_inserter(within), [&](ir::NodeId id) {
    return peers_ == nullptr && std::ranges::all_of(trace_.graph().operands(id), is_at_hand);
  });
  return within;
}

std::optional<Evaluator::Read> Evaluator::plan_read(const Values& values,
                                                    const std::function<Values()>& due,
                                                    bool may_leave_spares) {
  Read read{.sources = selections_.sources_of_read(values)};
  const passes::Extract bare = trace_.extract(values, {});
  if (held_.settle_choices(values, bare)) {
    return std::nullopt;
  }
  read.holdable = held_.worth_holding(bare, live());
  // Peers plan together, and might not agree on whether to try micro-batches that are optional.
  if (read.sources.values.empty() && peers_ == nullptr) {
    read.sources = selections_.possible_sources_of(joined(values, read.holdable));
  }
  const bool selects = !read.sources.values.empty();
  if (selects && (!held_.are_spares_cautious() || selections_.starts_anew(read.sources)) &&
      held_.drop_spares()) {
    return std::nullopt;
  }
  std::vector<Values> choices = choices_for(values, bare, read.holdable, due);
  read.effects = effects_within(bare);

  // Peers have budgets of their own, and must all have the same graph.
  if (peers_ == nullptr && may_leave_spares) {
    const Values& most = choices.front();
    if (try_leaving_all(read, most, bare)) {
      return read;
    }
    if (held_.drop_spares(account_.budget() / kSpareShare)) {
      return std::nullopt;
    }
    Values spares = reused_spares(trace_, bare, held_of(most, values.size(), read.holdable),
                                  account_.budget() / kSpareShare);
    if (!spares.empty() && try_with_spares(read, most, bare, std::move(spares), /*may_cut=*/true)) {
      return read;
    }
  }
  const bool has_spares = !held_.spares().empty();
  if (has_spares && choices.size() > 1 && !read.holdable.empty()) {
    choices.pop_back();  // What is held for good comes before them.
  }
  const auto first_that_fits = [&](bool is_cautious) {
    return std::ranges::any_of(choices, [&](const Values& choice) {
      if (&choice == &choices.back() && !is_cautious && !has_spares) {
        read.evaluation = prepare(choice, read.effects);
        read.is_cautious = false;
        return true;
      }
      return try_read(read, choice, bare, is_cautious);
    });
  };
  if (first_that_fits(/*is_cautious=*/selects)) {
    return read;
  }
  if (held_.drop_spares()) {
    return std::nullopt;
  }
  first_that_fits(/*is_cautious=*/false);
  return read;
}

bool Evaluator::try_read(Read& read, const Values& roots, const passes::Extract& bare,
                         bool is_cautious, bool may_cut) {
  read.evaluation = prepare(roots, read.effects);
  read.is_cautious = is_cautious;
  plan::Limits& limits = read.evaluation.limits;
  if (is_cautious) {  // See Note [Selections that last].
    limits.fixed = selections_.micro_batches(read.sources, bare, limits);
  }
  limits.may_cut = may_cut || limits.fixed;
  const bool fits = launcher_.try_to_fit(read.evaluation);
  limits.may_cut = true;  // For a run that takes more than was predicted.
  return fits;
}

bool Evaluator::try_with_spares(Read& read, const Values& roots, const passes::Extract& bare,
                                Values spares, bool may_cut) {
  const Values all = joined(roots, spares);
  const bool needs_caution = !read.sources.values.empty() || selections_.has_certain_sources();
  const bool fits =
      ((needs_caution || selections_.has_sources()) && try_read(read, all, bare, true, may_cut)) ||
      (!needs_caution && try_read(read, all, bare, /*is_cautious=*/false, may_cut));
  if (fits) {
    read.spares = std::move(spares);
  }
  return fits;
}

bool Evaluator::try_leaving_all(Read& read, const Values& roots, const passes::Extract& bare) {
  if (launcher_.is_capped()) {
    return false;
  }
  const size_t asked_for = bare.graph.roots.size();
  Values spares = live_spares(trace_, trace_.extract(roots, {}), live(),
                              held_of(roots, asked_for, read.holdable));
  const int64_t reserved = account_.device().is_cpu() ? 0 : account_.budget() / kSpareShare;
  read.leaves_all = bytes_of(trace_.graph(), spares) <= account_.room() - reserved &&
                    try_with_spares(read, roots, bare, std::move(spares), /*may_cut=*/false);
  return read.leaves_all;
}

void Evaluator::hold_results(const Read& read, size_t asked_for,
                             const std::vector<at::Tensor>& data) {
  const Values unfit = selections_.earlier_sources();
  selections_.note_read(read.sources, read.is_cautious);
  held_.begin_evaluation();
  held_.note_use_of_spares(read.evaluation.step);
  if (!read.leaves_all) {
    most_spare_bytes_ = std::max(most_spare_bytes_, bytes_of(trace_.graph(), read.spares));
  }
  const Held::WithoutSpares hidden(held_);
  for (size_t i = 0; i < data.size(); ++i) {
    const ir::ValueId id = read.evaluation.roots[i];
    const bool is_spare = std::ranges::binary_search(read.spares, id);
    if (held_.find(id) != nullptr || trace_.graph().value(id).is_known ||
        ((is_spare || trace_.batch(id)) && std::ranges::binary_search(unfit, id))) {
      continue;
    }
    if (!is_spare && (i >= asked_for || std::ranges::binary_search(read.holdable, id))) {
      held_.hold(id, data[i]);
    } else if (is_spare) {
      held_.hold_spare(id, data[i], read.is_cautious);
    }
  }
  // A reader that cannot have the memory to itself takes a copy.
  for (const ir::ValueId root : std::span(read.evaluation.roots).first(asked_for)) {
    const ir::ValueId id = trace_.graph().buffer(root);
    if (trace_.graph().bytes(id) > account_.room() && std::ranges::count(held_.spares(), id) > 0) {
      held_.forget(id);
    }
  }
}

int64_t Evaluator::spare_room() const {
  const int64_t share = account_.budget() / kSpareShare;
  // Whoever sets `micro_batch` wants little memory taken, whatever the budget.
  return launcher_.is_capped() ? std::min(share, 2 * most_spare_bytes_) : share;
}

}  // namespace wholebatch
