#include "block/selections.h"

#include "passes/ties.h"
#include "plan/planner.h"

namespace wholebatch {
namespace {

using passes::Comparisons;

/// Which values of the recorded graph a step's comparisons see.
class Compared {
 public:
  Compared(const passes::Extract& step, Comparisons counted)
      : step_(step), compared_(passes::find_compared(step.graph, counted)) {}

  bool has(ir::ValueId id) const {
    return step_.new_values[id] != ir::kNone && compared_[step_.new_values[id]];
  }
  bool computes(ir::ValueId id) const {
    return has(id) && !step_.graph.value(step_.new_values[id]).is_known;
  }

 private:
  const passes::Extract& step_;
  std::vector<bool> compared_;
};

}  // namespace

Values Selections::mismatched(const passes::Extract& step) const {
  if (held_.selections().empty() || held_.spares().empty()) {
    return {};
  }
  const Compared compared(step, Comparisons::AllAndPairings);
  const Held::WithoutSpares hidden(held_);
  std::multimap<ir::ValueId, ir::ValueId> selections_by_source;
  for (const ir::ValueId id : held_.selections()) {
    for (const ir::ValueId source :
         compared.has(id) ? passes::selected_from(trace_.graph(), id) : Values()) {
      selections_by_source.emplace(source, id);
    }
  }
  Values found;
  for (const ir::ValueId spare : selections_by_source.empty() ? Values() : held_.spares()) {
    const Values sources =
        compared.has(spare) ? passes::selected_from(trace_.graph(), spare, /*is_picked_from=*/true)
                            : Values();
    // The latest source that they share is the one through which they see all earlier ones.
    std::set<ir::ValueId> seen;
    for (const ir::ValueId source : sources) {
      const auto [first, last] = selections_by_source.equal_range(source);
      for (const ir::ValueId selection : std::ranges::subrange(first, last) | std::views::values) {
        const auto [earlier, later] =
            std::minmax({held_.evaluation_of(spare), held_.evaluation_of(selection)});
        const bool both_saw_it =
            held_.find(source) != nullptr && held_.evaluation_of(source) <= earlier;
        if (seen.insert(selection).second && earlier != later && !both_saw_it) {
          found.insert(found.end(), {spare, selection});
        }
      }
    }
  }
  return found;
}

bool Selections::forget_stale(const passes::Extract& step) {
  Values stale;
  const auto find_stale = [&](const Values& held, Comparisons counted, bool is_picked_from) {
    if (held.empty()) {
      return;
    }
    const Compared compared(step, counted);
    const Held::WithoutSpares hidden(held_);
    std::ranges::copy_if(held, std::back_inserter(stale), [&](ir::ValueId id) {
      return compared.has(id) &&
             std::ranges::any_of(passes::selected_from(trace_.graph(), id, is_picked_from),
                                 [&](ir::ValueId source) { return compared.computes(source); });
    });
  };
  find_stale(held_.selections(), Comparisons::AllAndPairings, /*is_picked_from=*/false);
  find_stale(held_.spares(), Comparisons::All, /*is_picked_from=*/true);
  std::ranges::copy(mismatched(step), std::back_inserter(stale));
  std::ranges::for_each(stale, [&](ir::ValueId id) { held_.forget(id); });
  return !stale.empty();
}

Selections::Sources Selections::sources_of_read(const Values& values) {
  const Held::WithoutSpares hidden(held_);
  Values sources;
  for (const ir::ValueId id : values) {
    std::ranges::copy(passes::selected_from(trace_.graph(), id), std::back_inserter(sources));
  }
  if (trace_.has_batch()) {  // What is whole and comes from the batch is held after this read.
    std::erase_if(sources, [&](ir::ValueId id) { return !trace_.batch(id) && trace_.is_work(id); });
  }
  // One that is held was found in other micro-batches.
  const auto is_new_source = [&](ir::ValueId id) {
    return !sources_.contains(id) && std::ranges::find(sources, id) != sources.end();
  };
  for (const ir::ValueId id : sources.empty() ? Values() : held_.selections()) {
    if (std::ranges::any_of(passes::selected_from(trace_.graph(), id), is_new_source)) {
      held_.forget(id);
    }
  }
  return {std::move(sources), /*are_certain=*/true};
}

Selections::Sources Selections::possible_sources_of(const Values& values) const {
  const Held::WithoutSpares hidden(held_);
  Values sources;
  for (const ir::ValueId id : values) {
    if (at::isFloatingType(trace_.type(id).element.dtype) &&
        passes::selected_from(trace_.graph(), id).empty()) {
      std::ranges::copy_if(passes::selected_from(trace_.graph(), id, /*is_picked_from=*/true),
                           std::back_inserter(sources), [&](ir::ValueId source) {
                             return trace_.batch(source) && trace_.is_work(source);
                           });
    }
  }
  return {std::move(sources), /*are_certain=*/false};
}

Values Selections::earlier_sources() const {
  const Held::WithoutSpares hidden(held_);
  Values sources;
  std::ranges::copy(sources_ | std::views::keys, std::back_inserter(sources));
  for (const ir::ValueId id : held_.selections()) {
    std::ranges::copy(passes::selected_from(trace_.graph(), id), std::back_inserter(sources));
  }
  std::ranges::sort(sources);
  return sources;
}

const plan::MicroBatches& Selections::micro_batches(const Sources& sources,
                                                    const passes::Extract& step,
                                                    const plan::Limits& limits) {
  if (starts_anew(sources)) {
    possible_sources_.clear();
    micro_batches_.clear();
  }
  micro_batches_.merge(plan::cautious_micro_batches(step.graph, limits));
  return micro_batches_;
}

void Selections::note_read(const Sources& sources, bool is_repeatable) {
  for (const ir::ValueId id : sources.values) {
    if (sources.are_certain) {
      sources_.try_emplace(id, true).first->second &= is_repeatable;
    } else if (is_repeatable) {
      possible_sources_.insert(id);
    }
  }
}

void Selections::constrain(Evaluation& evaluation) const {
  if (!has_sources()) {
    return;
  }
  const Compared with_any(evaluation.step, Comparisons::All);
  if (std::ranges::any_of(possible_sources_,
                          [&](ir::ValueId id) { return with_any.computes(id); })) {
    evaluation.repeats_read = Evaluation::Repeats::IfItFits;
  }
  const Compared with_outsiders(evaluation.step, Comparisons::WithOutsiders);
  for (const auto& [id, is_repeatable] : sources_) {
    if (with_outsiders.computes(id)) {
      evaluation.repeats_read = is_repeatable ? Evaluation::Repeats::Always : throw cannot_repeat();
    }
  }
  if (evaluation.repeats_read != Evaluation::Repeats::No) {
    evaluation.limits.fixed = micro_batches_;
  }
}

std::runtime_error Selections::cannot_repeat() {
  return std::runtime_error(
      "wholebatch: a maximum, minimum or other selected element was read, as by item() or numpy(), "
      "and the values that it was found among are compared later. They no longer fit in the "
      "micro-batches in which it was found, and in others they could round differently and miss "
      "it. Compare with the tensor itself and read it after the block, or pass a small "
      "micro_batch.");
}

void Selections::renumber(const Values& renumbered) {
  for (const auto& [old, is_repeatable] : std::exchange(sources_, {})) {
    if (renumbered[old] != ir::kNone) {
      sources_.emplace(renumbered[old], is_repeatable);
    }
  }
  for (const ir::ValueId old : std::exchange(possible_sources_, {})) {
    possible_sources_.insert(renumbered[old]);
  }
  possible_sources_.erase(ir::kNone);
}

}  // namespace wholebatch
