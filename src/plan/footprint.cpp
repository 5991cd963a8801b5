#include "plan/footprint.h"

#include <algorithm>
#include <cmath>

namespace wholebatch::plan {
namespace {

using Action = Step::Action;

constexpr Footprint kAll{1, 0};

/// `share` of so many bytes. A micro-batch is aligned by itself.
Footprint part_of(const Program& program, int64_t bytes, Footprint share) {
  const int64_t padding = bytes > 0 && share.per_row > 0 ? device_of(program.device).alignment : 0;
  const auto size = static_cast<double>(bytes);
  return {size * share.fixed + static_cast<double>(padding), size * share.per_row};
}

void raise(Footprint& most, Footprint other) {
  most = {std::max(most.fixed, other.fixed), std::max(most.per_row, other.per_row)};
}

/// Whether the op writes its first result over this operand.
bool overwrites(const Program& program, OpId id, size_t operand, std::span<const SlotId> reusable) {
  const auto operands = program.operands[id];
  if (!program.ops[id].signature->operands[operand].reusable || operands[operand] == kNone) {
    return false;
  }
  const SlotId buffer = program.slots[operands[operand]].buffer;
  const auto shows_buffer = [&](SlotId slot) {
    return slot != kNone && program.slots[slot].buffer == buffer;
  };
  return std::ranges::find(reusable, buffer) != reusable.end() &&
         program.slots[buffer].bytes == program.slots[program.ops[id].first_result].bytes &&
         std::ranges::count_if(operands, shows_buffer) == 1;
}

/// The bytes of a slot if a slice of it has to be copied, by the executor or by the kernel.
int64_t copied_bytes(const Program& program, SlotId id, Layout layout) {
  const Signature::Result& type = program.slots[id].type();
  const bool is_copied = layout.outer(type.geometry.sizes) > 1 ||
                         (type.geometry.is_dense() && !type.geometry.rows_are_outermost(layout));
  return is_copied && type.device == program.device ? type.geometry.bytes() : 0;
}

/// What an op takes on top of its operands, when it covers `share` of its cut.
Footprint own_working_set(const Program& program, OpId id, Footprint share,
                          std::span<const SlotId> reusable) {
  const Op& op = program.ops[id];
  Footprint total;
  if (op.kind != Op::Kind::Compute && op.kind != Op::Kind::Local) {
    return total;
  }
  const Signature& signature = *op.signature;
  const bool on_device = signature.results.empty() || signature.results[0].device == program.device;
  const auto add_workspace = [&](int64_t bytes, Layout layout) {
    total += part_of(program, on_device ? bytes : 0, layout ? share : kAll);
  };
  add_workspace(signature.fixed_workspace, {});
  add_workspace(op.cut ? signature.rule.factors[op.cut.dim].workspace : 0, op.cut);
  bool in_place = false;
  for (size_t i = 0; const SlotId operand : program.operands[id]) {
    const Layout layout = signature.rule.operand_layout(i, op.cut);
    add_workspace(signature.operands[i].workspace, layout);
    add_workspace(op.is_barrier ? signature.operands[i].partial_workspace : 0, layout);
    in_place = in_place || overwrites(program, id, i, reusable);
    if (operand != kNone && layout && !program.slots[operand].split) {
      total += part_of(program, copied_bytes(program, operand, layout), share);
    }
    ++i;
  }
  for (const SlotId slot : program.results(id)) {
    const Slot& result = program.slots[slot];
    add_workspace(result.type().workspace, result.split);
    const bool fused =
        result.total != kNone && signature.accumulates && result.type().sum_itemsize == 0;
    if (!fused && !std::exchange(in_place, false)) {
      total += part_of(program, result.bytes, result.split ? share : kAll);
    }
    if (result.total != kNone && result.type().sum_itemsize > 0) {
      total += part_of(program, program.slots[result.total].accumulator_bytes(),
                       kAll);  // Its wide copy.
    }
  }
  return total;
}

/// The same with its local operands, and what it takes to make them.
Footprint working_set(const Program& program, OpId id, Footprint share,
                      std::span<const SlotId> reusable) {
  double live = 0;
  double most = 0;
  for (const auto& [op, dying] : program.local_steps(id)) {
    most = std::max(most, live + own_working_set(program, op, kAll, dying).fixed);
    live += static_cast<double>(program.slots[program.ops[op].first_result].bytes);
    for (const SlotId slot : dying) {
      live -= static_cast<double>(program.slots[slot].bytes);
    }
  }
  Footprint total = own_working_set(program, id, share, reusable);
  total.fixed = std::max(most, total.fixed + live);
  return total;
}

/// Drops the steps that take no more than another at any micro-batch size.
void keep_peaks(std::vector<std::pair<Footprint, int32_t>>& steps) {
  std::ranges::stable_sort(steps, std::greater<>(), [](const auto& step) {
    return std::pair(step.first.per_row, step.first.fixed);
  });
  double most = -1;
  std::erase_if(steps, [&](const auto& step) {
    const bool is_below = step.first.at(1) <= most;
    most = std::max(most, step.first.at(1));
    return is_below;
  });
  steps.shrink_to_fit();
}

}  // namespace

Footprint& Footprint::operator+=(Footprint other) {
  fixed += other.fixed;
  per_row += other.per_row;
  return *this;
}

Footprint& Footprint::operator-=(Footprint other) {
  return *this += {-other.fixed, -other.per_row};
}

int64_t working_set(const Program& program, OpId id, std::span<const SlotId> reusable) {
  return std::llround(working_set(program, id, kAll, reusable).fixed);
}

Surveyor::Surveyor(const Problem& problem)
    : problem_(problem),
      program_(*problem.program),
      halos_(program_),
      pieces_(program_.slots.size()),
      shares_(program_.slots.size()) {}

/// For each step, the share of its cut that it covers. Halos are measured on a row in the middle.
std::vector<Footprint> Surveyor::shares_of(const Script& script, int64_t rows) {
  const double row = 1 / static_cast<double>(rows);
  std::vector<Footprint> shares(script.steps.size(), {0, row});
  const auto first = std::ranges::find_if(script.steps, &Step::runs_op);
  if (!program_.axes[program_.ops[first->id].axis].slides) {
    return shares;
  }
  const std::vector<Cover>& covers = halos_.cover(script, rows, {rows / 2, 1});
  for (size_t index = 0; index < shares.size(); ++index) {
    const Step step = script.steps[index];
    const int64_t length =
        step.runs_op() ? program_.ops[step.id].cut.rows : program_.slots[step.id].split.rows;
    // Elsewhere, the ends may round outwards.
    const int64_t count =
        std::max(covers[index].core.count, covers[index].made.count) + (length % rows == 0 ? 0 : 2);
    shares[index].fixed =
        std::max(0.0, static_cast<double>(count) / static_cast<double>(length) - row);
  }
  return shares;
}

Demand Surveyor::survey(const Script& script) {
  Demand demand{.rows = rows_of(program_, script)};
  const std::vector<Footprint> shares = shares_of(script, demand.rows);
  Footprint live;
  Footprint arriving;
  Footprint leaving;
  for (int32_t index = 0; index < std::ssize(script.steps); ++index) {
    const Step step = script.steps[index];
    Footprint during = live;
    for_pieces(program_, step, [&](SlotId id, bool is_new) {
      const Slot& slot = program_.slots[id];
      if (is_new) {
        const bool is_slice =
            step.action == Action::Load && slot.type().geometry.rows_are_outermost(slot.split);
        shares_[id] = shares[index];
        live += pieces_[id] = part_of(program_, is_slice ? 0 : slot.bytes, shares[index]);
      }
    });
    during += transient(step, shares[index], script.dying[index]);
    demand.peaks.emplace_back(during, index);
    if (step.action == Action::Spill) {
      raise(leaving, part_of(program_, program_.slots[step.id].bytes, shares_[step.id]));
    } else if (can_start_early(program_, step)) {
      raise(arriving, pieces_[step.runs_op() ? program_.ops[step.id].first_result : step.id]);
    }
    std::ranges::for_each(script.dying[index], [&](SlotId id) { live -= pieces_[id]; });

    if (step.runs_op()) {
      const OpCost cost = problem_.costs[step.id];
      (program_.ops[step.id].kind == Op::Kind::Compute ? demand.work : demand.traffic) += cost.work;
      demand.overhead += cost.overhead + cost.work * shares[index].fixed;
      demand.local_work += cost.local_work;
    } else {
      const bool on_disk = step.action == Action::Spill || step.action == Action::Fetch;
      const double cost =
          (step.arrives() ? load_cost : store_cost)(program_.slots[step.id], on_disk);
      demand.traffic += cost;
      demand.overhead += cost * shares[index].fixed;
    }
  }
  keep_peaks(demand.peaks);
  if (program_.overlaps) {  // See Note [Transfers].
    arriving += leaving;
    std::ranges::for_each(demand.peaks, [&](auto& peak) { peak.first += arriving; });
  }
  return demand;
}

/// Whether the op may take fewer rows of a micro-batch than that has.
bool Surveyor::is_cropped(OpId id, SlotId input, Footprint share) const {
  const Op& op = program_.ops[id];
  return shares_[input].fixed > share.fixed ||
         (op.signature != nullptr && op.signature->rule.slides(op.cut));
}

Footprint Surveyor::transient(Step step, Footprint share, std::span<const SlotId> dying) const {
  if (!step.runs_op()) {
    const Slot& slot = program_.slots[step.id];
    const bool on_disk = step.action == Action::Spill || step.action == Action::Fetch;
    Footprint size = step.arrives() ? pieces_[step.id] : Footprint{};
    if (on_disk && !slot.type().geometry.rows_are_outermost(slot.split)) {
      size += part_of(program_, slot.bytes,
                      share);  // On disk the rows are outermost, which takes a copy.
    }
    return size;
  }
  Footprint copies;
  std::vector<SlotId> reusable;
  for (const SlotId input : program_.inputs[step.id]) {
    if (!program_.slots[input].split) {
      continue;
    }
    if (is_cropped(step.id, input, share)) {
      copies +=
          part_of(program_, program_.slots[input].bytes, {shares_[input].fixed, share.per_row});
    } else if (pieces_[input].per_row > 0 && std::ranges::find(dying, input) != dying.end()) {
      reusable.push_back(input);
    }
  }
  return copies += working_set(program_, step.id, share, reusable);
}

}  // namespace wholebatch::plan
