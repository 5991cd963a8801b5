#include "common/whole_values.h"

#include <algorithm>
#include <optional>
#include <set>

namespace wholebatch {
namespace {

using Kind = plan::Op::Kind;

/// Values are named if together they are this share of the peak.
constexpr int64_t kShareOfPeak = 8;

/// Says why a plan has a slot whole.
class Reasons {
 public:
  Reasons(const ir::Graph& graph, const plan::Plan& plan, const Explainer::Sites& sites)
      : graph_(graph), plan_(plan), program_(*plan.program), sites_(sites) {}

  /// Empty if it would be cut, were that needed.
  std::string of(plan::SlotId id) {
    const plan::Op& op = program_.producer(id);
    if (op.kind == Kind::Total) {
      return "every piece adds to it";
    }
    if (op.kind == Kind::Gather) {
      return of_gathered(id);
    }
    if (!tracker_) {
      tracker_.emplace(graph_, graph_.marks());
    }
    const passes::Choice& choice = tracker_->choice(op.sources[0]);
    if (choice.lacks_rule) {
      return "its operator has no rule along the batch";
    }
    if (!plan_.sweeps.empty()) {
      return "no axis that is cut passes through it";
    }
    return choice.cut || tracker_->track(graph_.node(op.sources[0]).first_result).mark[0]
               ? ""
               : "no axis that was split passes through it";
  }

 private:
  std::string of_gathered(plan::SlotId id) const {
    for (const plan::OpId reader : program_.readers[id]) {
      const plan::Op& op = program_.ops[reader];
      if (op.kind != Kind::Compute) {
        continue;
      }
      const std::string site = sites_(op.sources[0]);
      if (op.signature->rule.side(op.cut) != ir::Factor::Side::None) {
        return site + " moves rows by an index, so any piece may need any of its rows";
      }
      return site + (op.cut ? " takes it in other pieces, or whole" : " runs whole");
    }
    return "it is read, or kept for a later read";
  }

  const ir::Graph& graph_;
  const plan::Plan& plan_;
  const plan::Program& program_;
  const Explainer::Sites& sites_;
  std::optional<passes::Tracker> tracker_;
};

}  // namespace

void WholeValues::add(const ir::Graph& graph, const plan::Plan& plan, const Explainer::Sites& sites,
                      bool is_read) {
  const plan::Program& program = *plan.program;
  // Gradients are whole by nature, and so is what an optimizer makes of them.
  std::set<int64_t> result_sizes;
  for (const plan::SlotId root : program.roots) {
    if (!is_read || program.producer(program.slots[root].buffer).kind == Kind::Total) {
      result_sizes.insert(program.slots[root].type().geometry.numel());
    }
  }
  for (const plan::OpId output : program.overwritten | std::views::keys) {
    result_sizes.insert(program.slots[program.operands[output][0]].type().geometry.numel());
  }
  Reasons reasons(graph, plan, sites);
  for (const plan::SlotId id : program.slot_ids()) {
    const plan::Slot& slot = program.slots[id];
    const plan::Op& op = program.ops[slot.op];
    const bool is_made_whole = op.kind == Kind::Compute && !op.cut;
    if (slot.bytes < kLeastBytes ||
        (!is_made_whole && op.kind != Kind::Gather && op.kind != Kind::Total) ||
        (is_made_whole && (op.signature->patch_bytes > 0 || op.signature->is_remote)) ||
        (op.kind != Kind::Gather && result_sizes.contains(slot.type().geometry.numel()))) {
      continue;
    }
    if (std::string reason = reasons.of(id); !reason.empty()) {
      add({slot.bytes, slot.type().geometry.sizes, sites(op.sources[0]), std::move(reason)});
    }
  }
}

void WholeValues::add(const WholeValue& value) {
  const auto [entry, is_new] = values_.try_emplace({value.cause, value.shape, value.reason}, value);
  entry->second.count += is_new ? 0 : value.count;
}

std::vector<WholeValue> WholeValues::beside(int64_t peak_bytes) const {
  const auto bytes_of = [](const WholeValue& value) { return value.bytes * value.count; };
  std::vector<WholeValue> large;
  std::ranges::copy_if(
      values_ | std::views::values, std::back_inserter(large),
      [&](const WholeValue& value) { return bytes_of(value) >= peak_bytes / kShareOfPeak; });
  std::ranges::stable_sort(large, std::greater<>(), bytes_of);
  return large;
}

}  // namespace wholebatch
