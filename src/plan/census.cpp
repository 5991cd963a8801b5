#include "plan/census.h"

#include <cmath>
#include <numeric>
#include <set>

#include "plan/footprint.h"
#include "plan/ledger.h"

namespace wholebatch::plan {
namespace {

using Use = Census::Use;

constexpr size_t kNamed = 5;

class Counter {
 public:
  Counter(const Problem& problem, const Plan& plan)
      : problem_(problem),
        program_(*problem.program),
        plan_(plan),
        has_data_(std::ranges::any_of(program_.slots, &Slot::is_data)) {}

  Census run() && {
    Ledger ledger(problem_, plan_);
    for (int32_t index = 0; index < plan_.peak_step; ++index) {
      ledger.begin(index);
      ledger.end(index);
    }
    ledger.begin(plan_.peak_step);
    for (const SlotId id : program_.slot_ids()) {
      add(id, ledger.bytes(id), ledger.is_open(id));
    }
    const Step step = plan_.script.steps[plan_.peak_step];
    if (step.action == Step::Action::Sweep) {
      add_sweep(step.id);
    } else {
      note_running(step);
      add_results(step, plan_.peak_bytes - ledger.bytes());
    }
    return std::move(census_);
  }

 private:
  void note_running(Step step) {
    const Op& op = step.runs_op() ? program_.ops[step.id] : program_.producer(step.id);
    const bool has_line = op.kind != Op::Kind::Leaf && op.kind != Op::Kind::Output;
    census_.source = has_line ? op.sources[0] : kNone;
  }

  /// A result that is written over an operand adds nothing, so no more than `left` is counted.
  void add_results(Step step, int64_t left) {
    for (const SlotId id : step.runs_op() ? program_.results(step.id) : std::views::iota(0, 0)) {
      if (const int64_t bytes = program_.slots[id].bytes; bytes <= left) {
        add(id, bytes, false);
        left -= bytes;
      }
    }
  }

  void add_sweep(int32_t index) {
    const Sweep& sweep = plan_.sweeps[index];
    if (sweep.body) {
      const Census& inner = sweep.body->plan->census;
      std::ranges::transform(census_.bytes, inner.bytes, census_.bytes.begin(), std::plus<>());
      std::ranges::for_each(inner.largest, [&](const Census::Tensor& tensor) { name(tensor); });
      census_.source = inner.source;
      census_.micro_batch = std::max<int64_t>(1, inner.micro_batch);
      return;
    }
    census_.micro_batch = std::min(sweep.micro_batch, sweep.own.count);
    if (plan_.peak_inner_step == kNone) {
      note_running({Step::Action::Reduce, problem_.schedule->sweeps[index].back()});
      return;
    }
    const Script script = plan_.writer().write(index);
    Surveyor surveyor(problem_);
    surveyor.survey(script);
    std::set<SlotId> live;
    for (int32_t inner = 0; inner <= plan_.peak_inner_step; ++inner) {
      for_pieces(program_, script.steps[inner], [&](SlotId id, bool) { live.insert(id); });
      if (inner < plan_.peak_inner_step) {
        std::ranges::for_each(script.dying[inner], [&](SlotId id) { live.erase(id); });
      }
    }
    note_running(script.steps[plan_.peak_inner_step]);
    for (const SlotId id : live) {
      const int64_t rows = program_.slots[id].split.rows * census_.micro_batch / sweep.rows;
      add(id, std::llround(surveyor.piece_of(id).at(census_.micro_batch)), false, rows);
    }
  }

  /// `rows` is zero for a value with all of them.
  void add(SlotId id, int64_t bytes, bool is_open, int64_t rows = 0) {
    const int64_t counted = std::reduce(census_.bytes.begin(), census_.bytes.end());
    if (bytes == 0 || counted + bytes > plan_.peak_bytes) {
      return;
    }
    const Slot& slot = program_.slots[id];
    Use use = slot.is_data || !has_data_ ? Use::Activation : Use::WeightCopy;
    if (is_open || slot.is_root) {
      use = is_open ? Use::Accumulator : Use::Result;
    }
    census_.bytes.at(static_cast<size_t>(use)) += bytes;
    if (census_.largest.size() < kNamed || bytes > census_.largest.back().bytes) {
      const Geometry& geometry = slot.type().geometry;
      const Op& op = program_.ops[slot.op];
      name({bytes, use, rows > 0 ? geometry.piece(slot.split, rows).sizes : geometry.sizes,
            op.kind == Op::Kind::Leaf ? kNone : op.sources[0]});
    }
  }

  void name(const Census::Tensor& tensor) {
    auto& largest = census_.largest;
    largest.insert(
        std::ranges::upper_bound(largest, tensor.bytes, std::greater<>(), &Census::Tensor::bytes),
        tensor);
    largest.resize(std::min(largest.size(), kNamed));
  }

  const Problem& problem_;
  const Program& program_;
  const Plan& plan_;
  bool has_data_;
  Census census_;
};

}  // namespace

Census take_census(const Problem& problem, const Plan& plan) {
  return plan.peak_step == kNone ? Census{} : Counter(problem, plan).run();
}

}  // namespace wholebatch::plan
