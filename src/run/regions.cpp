#include "run/regions.h"

#include <unordered_set>

#include "plan/trial.h"
#include "run/recipe.h"
#include "run/ties.h"

namespace wholebatch::run {
namespace {

using plan::Op;
using plan::OpId;
using plan::SlotId;
using plan::Step;
using Action = Step::Action;

constexpr size_t kMostMembers = 64;
constexpr int kMostPassed = 3;
/// A call of compiled code takes about as long as making this much, and compiling as much longer.
constexpr int64_t kLeastPieceBytes = int64_t{256} << 10;
constexpr int64_t kLeastSweepBytes = int64_t{8} << 20;

}  // namespace

RegionFinder::RegionFinder(const plan::Plan& plan, int64_t slack)
    : program_(*plan.program), slack_(slack), is_tied_(find_tied_ops(program_)) {}

bool RegionFinder::can_join(Step step) const {
  if (step.action != Action::Run) {
    return false;
  }
  const Op& op = program_.ops[step.id];
  if (op.kind != Op::Kind::Compute || (has_ties() && is_tied_[step.id]) || op.result_count != 1 ||
      !program_.slots[op.first_result].split) {
    return false;
  }
  const Kernel& kernel = as_kernel(op.signature->origin());
  // Its call must be the same for each micro-batch, and its result no partial one further out.
  const auto is_plain_cut = [&](const ir::Signature& signature, ir::Cut cut) {
    const auto moves = [&](const Slicing::StartArgument& argument) {
      const ir::Factor& factor = signature.rule.factors[cut.dim];
      const auto& places = argument.operand < 0 ? factor.results : factor.operands;
      return places[std::max(argument.operand, 0)].dim == argument.dim;
    };
    return !cut || (signature.rule.result_layout(0, cut) && !signature.rule.slides(cut) &&
                    std::ranges::none_of(kernel.slicing.start_arguments, moves));
  };
  for (const ir::Signature* piece = op.signature; piece->whole; piece = piece->whole.get()) {
    if (!is_plain_cut(*piece->whole, piece->whole_cut)) {
      return false;
    }
  }
  const auto is_awkward = [&](SlotId id) {
    if (id == ir::kNone) {
      return false;
    }
    const plan::Slot& slot = program_.slots[id];
    const plan::Slot& buffer = program_.slots[slot.buffer];
    return program_.is_local(id) ||
           as_kernel(slot.signature->origin()).elements[slot.result] !=
               as_kernel(buffer.signature->origin()).elements[buffer.result];
  };
  return can_replay(kernel) && !kernel.uploads && is_plain_cut(*op.signature, op.cut) &&
         std::ranges::none_of(program_.operands[step.id], is_awkward);
}

std::vector<Region> RegionFinder::gather(std::vector<Step>& steps, int most_passed) const {
  std::vector<Step> ordered;
  std::vector<Region> regions;
  std::vector<Step> members;
  std::vector<Step> postponed;
  std::unordered_set<SlotId> made;
  int passed = 0;
  const auto close = [&] {
    if (members.size() > 1) {
      regions.push_back({ordered.size(), ordered.size() + members.size()});
    }
    std::ranges::copy(std::exchange(members, {}), std::back_inserter(ordered));
    std::ranges::copy(std::exchange(postponed, {}), std::back_inserter(ordered));
    made.clear();
    passed = 0;
  };
  for (const Step step : steps) {
    if (can_join(step)) {
      if (members.size() == kMostMembers) {
        close();
      }
      members.push_back(step);
      made.insert(program_.ops[step.id].first_result);
      continue;
    }
    bool depends = false;
    bool makes_piece = false;
    plan::for_pieces(program_, step, [&](SlotId id, bool is_new) {
      depends |= made.contains(id);
      makes_piece |= is_new;
    });
    if (!members.empty() && !makes_piece && most_passed > 0) {
      postponed.push_back(step);
      continue;
    }
    if (depends || (step.action != Action::Load && ++passed > most_passed)) {
      close();
    }
    ordered.push_back(step);
    passed = members.empty() ? 0 : passed;
  }
  close();
  steps = std::move(ordered);
  return regions;
}

int64_t RegionFinder::piece_bytes(const plan::Sweep& sweep, SlotId id) const {
  return program_.slots[id].bytes / sweep.rows * std::min(sweep.micro_batch, sweep.rows);
}

std::vector<int64_t> RegionFinder::live_bytes(const plan::Sweep& sweep,
                                              const plan::Script& script) const {
  std::vector<int64_t> before;
  int64_t live = 0;
  int64_t most = 0;
  for (size_t index = 0; const Step step : script.steps) {
    before.push_back(live);
    plan::for_pieces(program_, step,
                     [&](SlotId id, bool is_new) { live += is_new ? piece_bytes(sweep, id) : 0; });
    std::ranges::for_each(script.dying[index++],
                          [&](SlotId id) { live -= piece_bytes(sweep, id); });
    most = std::max(most, live);
  }
  before.push_back(most);
  return before;
}

std::vector<Region> RegionFinder::find(const plan::Sweep& sweep, plan::Script& script) const {
  if (program_.axes[sweep.axis].slides || sweep.body) {
    return {};
  }
  const int64_t room = live_bytes(sweep, script).back() + slack_;
  for (const int most_passed : {kMostPassed, 0}) {
    plan::Script reordered{script.steps};
    std::vector<Region> regions = gather(reordered.steps, most_passed);
    plan::find_dying(program_, reordered);
    const std::vector<int64_t> live = live_bytes(sweep, reordered);
    if (live.back() > room) {
      continue;
    }
    std::erase_if(regions, [&](const Region& region) {
      int64_t made = 0;
      int64_t largest = 0;
      int64_t outputs = 0;
      std::unordered_set<SlotId> own;
      for (size_t index = region.begin; index < region.end; ++index) {
        const SlotId result = program_.ops[reordered.steps[index].id].first_result;
        own.insert(result);
        made += piece_bytes(sweep, result);
        outputs += piece_bytes(sweep, result);
        largest = std::max(largest, piece_bytes(sweep, result));
        for (const SlotId id : reordered.dying[index]) {
          outputs -= own.contains(id) ? piece_bytes(sweep, id) : 0;
        }
      }
      const bool is_small = made < kLeastPieceBytes ||
                            made * (sweep.own.count / sweep.micro_batch) < kLeastSweepBytes;
      // Compiled code may have a value of its own between two loops.
      return outputs == 0 || (is_small && !plan::trial().compiles_all) ||
             live[region.begin] + outputs + std::min(largest, made - outputs) > room;
    });
    if (!regions.empty()) {
      script = std::move(reordered);
    }
    return regions;
  }
  return {};
}

}  // namespace wholebatch::run
