#include "plan/search.h"

#include <cmath>

#include "passes/axes.h"
#include "passes/locals.h"
#include "plan/body.h"
#include "plan/census.h"
#include "plan/trial.h"

namespace wholebatch::plan {
namespace {

/// Of the second tier, as a share of the plain step's cost. See Note [Candidates].
constexpr double kPrice = 0.5;
/// The most sweeps inside each other.
constexpr int kMostDepth = 3;
/// Each sweep's body is planned anew, so a retention whose sweeps are together this many times as
/// long as the program is not nested.
constexpr int64_t kMostNestedLength = 8;
/// Of many bodies, one that is longer than this has none of its own.
constexpr int32_t kLongBody = 1500;
/// The floor is not sought more finely than one part in so many.
constexpr int64_t kFloorPrecision = 32;
/// Bodies get a fine ladder if there are no more than this many.
constexpr size_t kFewSweeps = 4;
/// Bodies are planned for sizes that lie this far apart, so that rungs can share them.
constexpr double kRoomStep = 1.0625;

int64_t room_at(int step) { return std::llround(std::pow(kRoomStep, step)); }

/// The last step whose room is no more than `bytes`.
int step_below(int64_t bytes) {
  auto step = static_cast<int>(std::log(static_cast<double>(bytes)) / std::log(kRoomStep)) + 1;
  while (room_at(step) > bytes) {
    --step;
  }
  return step;
}

int64_t room_for(int64_t bytes) { return bytes <= 1 ? 1 : room_at(step_below(bytes - 1) + 1); }

bool fixes_a_cut(const Limits& limits) {
  return limits.fixed && std::ranges::any_of(*limits.fixed, [](const auto& entry) {
           return entry.second < entry.first;
         });
}

}  // namespace

/// One row of a sweep, with the bodies that were planned for it.
struct Search::Row {
  RowGraph graph;
  std::unique_ptr<Search> search;
  /// By their room, or zero for the one that needs the least.
  std::map<int64_t, std::shared_ptr<const Body>> bodies;
};

struct Search::Candidate {
  Candidate(Program program, const Limits& limits, Moves moves, bool is_fine, int parts)
      : problem(std::move(program), limits.sharing, parts),
        ladder(problem, moves, limits, is_fine) {}

  Problem problem;
  Ladder ladder;
  bool nests = false;
  std::map<std::vector<Step>, Row> rows;
};

// NOLINTBEGIN(misc-no-recursion): no deeper than kMostDepth

Search::Search(const Graph& graph, const Limits& limits, const passes::Dialect& dialect,
               passes::Pieces& pieces, int depth, bool is_fine)
    : graph_(graph),
      limits_(limits),
      dialect_(dialect),
      body_dialect_{.repeats_bits = dialect.repeats_bits, .lines = dialect.lines},
      pieces_(pieces),
      depth_(depth),
      is_fine_(is_fine),
      batch_rows_(passes::most_rows(graph)),
      may_run_whole_(limits.sharing == nullptr && !fixes_a_cut(limits) &&
                     batch_rows_ <= limits.most_at_once(batch_rows_) &&
                     (!trial().batch_slides || limits.micro_batch == INT64_MAX)) {}

Search::~Search() = default;

const Plan& Search::unsplit() {
  if (!unsplit_ || !unsplit_->program) {
    const ProgramOptions options{
        .device = limits_.device, .shares_totals = false, .deliveries = limits_.deliveries};
    const Problem problem(make_program(run_passes(graph_, {}, dialect_), options), nullptr);
    unsplit_ = assemble(problem, {.stages = problem.schedule->stages}, {.bytes = INT64_MAX}, {});
    unsplit_.value().census = take_census(problem, unsplit_.value());
    unsplit_.value().batch_rows = batch_rows_;
    plain_cost_ = problem.plain_cost;
  }
  return unsplit_.value();
}

std::optional<passes::CutGraph> Search::cut_by(const passes::Strategy& strategy) const {
  passes::CutGraph cut = run_passes(graph_, strategy, dialect_);
  const bool repeats_batch = strategy.is_batch && strategy.cuts_the_rest && !cut.has_further_axes;
  // Processes may choose different candidates, and must have the same sweeps all the same.
  const bool changes_sweeps = limits_.sharing != nullptr && cut.has_pins;
  if (repeats_batch || changes_sweeps || (strategy.cuts_the_rest && !cut.cuts.respects_opaque())) {
    return std::nullopt;
  }
  return cut;
}

std::unique_ptr<Search::Candidate> Search::make_candidate(const passes::CutGraph& cut, Moves moves,
                                                          bool nests, Form form) const {
  const ProgramOptions options{limits_.device, /*shares_totals=*/!limits_.fixed, form.has_locals,
                               limits_.deliveries};
  auto candidate =
      std::make_unique<Candidate>(make_program(cut, options), limits_, moves, is_fine_, form.parts);
  candidate->nests =
      nests && depth_ + 1 < kMostDepth && (is_fine_ || graph_.node_count() <= kLongBody);
  return candidate;
}

/// Call after the plain form has been added.
void Search::add_lean_forms(const passes::CutGraph& cut, Moves moves, bool nests, bool divides) {
  auto& candidates = second_tier_.value();
  const Problem& plain = candidates.back()->problem;
  int64_t local_bytes = 0;
  for (NodeId id = 0; const bool is_local : passes::find_locals(cut.cuts)) {
    local_bytes += is_local ? cut.graph->bytes(cut.graph->node(id).first_result) : 0;
    ++id;
  }
  int64_t passing_bytes = 0;
  for (const Op& op : plain.program->ops) {
    if (op.kind == Op::Kind::Total) {
      const Slot& total = plain.program->slots[op.first_result];
      passing_bytes += total.accumulator_bytes() - (limits_.deliveries.empty() ? total.bytes : 0);
    } else if (op.signature != nullptr && op.signature->is_remote) {
      passing_bytes += plain.program->slots[op.first_result].bytes;
    }
  }
  const bool has_locals = local_bytes >= kLeastLeanBytes;
  size_t sweeps = plain.schedule->sweeps.size();
  if (has_locals) {
    candidates.push_back(make_candidate(cut, moves, nests, {has_locals}));
  }
  // A body's totals are finished outside it.
  if (!divides || passing_bytes < kLeastLeanBytes || depth_ > 0) {
    return;
  }
  for (const Form form : std::span(kForms).subspan(2)) {
    auto candidate = make_candidate(cut, moves, nests, {has_locals, form.parts});
    if (const size_t count = candidate->problem.schedule->sweeps.size(); count > sweeps) {
      sweeps = count;
      candidates.push_back(std::move(candidate));
    }
  }
}

Search::Candidate& Search::batch() {
  if (!batch_) {
    const bool slides = trial().batch_slides && limits_.sharing == nullptr;
    batch_ = make_candidate(
        run_passes(
            graph_,
            {.marks = graph_.marks(), .is_batch = true, .slides = slides, .cuts_alike = !slides},
            dialect_),
        {.spills = limits_.may_spill}, /*nests=*/false, limits_.form);
  }
  return *batch_;
}

std::vector<std::unique_ptr<Search::Candidate>>& Search::second_tier() {
  if (second_tier_) {
    return *second_tier_;
  }
  auto& candidates = second_tier_.emplace();
  const auto add = [&](const passes::Strategy& strategy) {
    const Moves moves{.spills = limits_.may_spill, .remakes = true};
    if (const auto cut = cut_by(strategy)) {
      candidates.push_back(make_candidate(*cut, moves, /*nests=*/!limits_.fixed, limits_.form));
      if (limits_.sharing == nullptr) {
        add_lean_forms(*cut, moves, /*nests=*/!limits_.fixed,
                       /*divides=*/!strategy.is_batch || !strategy.cuts_the_rest);
      }
    }
  };
  if (may_run_whole_) {
    for (Marks& marks : limits_.fixed ? std::vector<Marks>() : passes::find_axes(graph_)) {
      add({.marks = std::move(marks), .slides = true, .cuts_the_rest = true});
    }
    add({});
  }
  if (cuts_batch() && (batch_rows_ > 0 || !may_run_whole_)) {
    add({.marks = graph_.marks(), .is_batch = true, .cuts_alike = limits_.fixed.has_value()});
    if (limits_.sharing == nullptr && !limits_.fixed) {
      add({.marks = graph_.marks(), .is_batch = true, .cuts_the_rest = true});
    }
  }
  return candidates;
}

/// What no plan of the second tier costs less than, before its price.
double Search::second_tier_cost() {
  return may_run_whole_ ? plain_cost_ : batch().ladder.least_cost();
}

std::optional<Plan> Search::cheapest(int64_t bytes) {
  if (const Plan& whole = unsplit(); may_run_whole_ && whole.peak_bytes <= bytes) {
    return whole;
  }
  if (!limits_.may_cut) {
    return std::nullopt;
  }
  if (depth_ == 0) {  // Only a body is asked again.
    unsplit_ = Plan{.peak_bytes = unsplit_bytes()};
  }
  Limits limits = limits_;
  limits.bytes = bytes;
  std::optional<Plan> best;
  if (cuts_batch()) {
    climb_down(batch(), limits, 0, best);
  }
  const double price = depth_ == 0 ? kPrice * plain_cost_ : 0;
  if (!best || (best->cost > second_tier_cost() + price && !trial().batch_slides)) {
    for (const auto& candidate : second_tier()) {
      climb_down(*candidate, limits, price, best);
    }
  }
  return best;
}

Plan Search::floor() {
  std::optional<Plan> best;
  if (const Plan& whole = unsplit(); may_run_whole_) {
    best = whole;
  }
  if (cuts_batch()) {
    climb_up(batch(), best);
  }
  for (const auto& candidate : second_tier()) {
    climb_up(*candidate, best);
  }
  best.value().fits = false;
  return std::move(best).value();
}

void Search::climb_down(Candidate& candidate, const Limits& limits, double price,
                        std::optional<Plan>& best) {
  std::optional<Retention> previous;
  for (size_t rung = 0; rung < candidate.ladder.rungs().size(); ++rung) {
    const Ladder::Rung& step = candidate.ladder.rungs()[rung];
    if (std::max(step.from_bytes, candidate.ladder.unavoidable_bytes()) > limits.bytes) {
      continue;
    }
    const Goal goal = best ? Goal{.cost = best->cost - price} : Goal{};
    const double least = candidate.ladder.least_cost_at(rung, goal.cost);
    auto choice = least < goal.cost ? candidate.ladder.choose(rung, goal.cost) : std::nullopt;
    const bool may_nest = candidate.nests && step.is_coarse;
    if (choice && (may_nest || !step.capacity || choice->retention != previous)) {
      if (auto plan = try_rung(candidate, rung, *choice, limits, goal);
          plan && std::max(plan->cost, choice->cost) < goal.cost) {
        // It counts as no cheaper than any figure by which it could have been passed over.
        plan->cost = std::max({plan->cost, least, choice->cost});
        plan->cost = price > 0 ? std::max(plan->cost, second_tier_cost()) + price : plan->cost;
        plan->census = take_census(candidate.problem, *plan);
        best = std::move(plan);
      }
      previous = std::move(choice->retention);
    }
  }
}

void Search::climb_up(Candidate& candidate, std::optional<Plan>& best) {
  const auto& rungs = candidate.ladder.rungs();
  std::optional<Retention> previous;
  for (size_t rung = rungs.size(); rung-- > 0;) {
    const Goal goal{.less_than = best ? best->least_bytes : INT64_MAX};
    const int64_t least = std::max(rungs[rung].from_bytes, candidate.ladder.unavoidable_bytes());
    if (least + least / kFloorPrecision >= goal.less_than) {
      return;
    }
    auto choice = candidate.ladder.choose(rung, goal.cost);
    if (!choice || choice->retention == previous) {
      continue;
    }
    if (auto plan = try_rung(candidate, rung, *choice, limits_, goal)) {
      plan->least_bytes = std::max(plan->least_bytes, rungs[rung].from_bytes);
      plan->census = take_census(candidate.problem, *plan);
      best = std::move(plan);
    }
    previous = std::move(choice->retention);
  }
}

std::optional<Plan> Search::try_rung(Candidate& candidate, size_t rung,
                                     const Retainer::Choice& choice, const Limits& limits,
                                     const Goal& goal) {
  Nester nester;
  if (candidate.nests && candidate.ladder.rungs()[rung].is_coarse &&
      choice.length <= kMostNestedLength * std::ssize(candidate.problem.program->ops)) {
    nester = [&](const Script& script, std::optional<int64_t> bytes) {
      return body_of(row_of(candidate, script), bytes);
    };
  }
  Sizer sizer;
  if (limits.fixed) {
    sizer = [&](int64_t rows) {
      const auto found = limits.fixed->find(rows);
      return found != limits.fixed->end() ? found->second : 0;
    };
  }
  auto plan = assemble(candidate.problem, choice.retention, limits, goal, nester, sizer);
  if (plan) {
    plan->batch_rows = batch_rows_;
  }
  return plan;
}

Search::Row& Search::row_of(Candidate& candidate, const Script& script) {
  const auto [entry, is_new] = candidate.rows.try_emplace(script.steps);
  Row& row = entry->second;
  if (is_new) {
    row.graph = make_row_graph(*candidate.problem.program, script, pieces_);
    row.search = std::make_unique<Search>(
        row.graph.graph, Limits{.may_spill = limits_.may_spill, .device = limits_.device},
        body_dialect_, pieces_, depth_ + 1,
        is_fine_ && candidate.problem.schedule->sweeps.size() <= kFewSweeps);
  }
  return row;
}

std::shared_ptr<const Body> Search::body_of(Row& row, std::optional<int64_t> bytes) {
  const int64_t inputs = row.graph.body.input_bytes;
  if (bytes && *bytes <= inputs) {
    return nullptr;
  }
  const int64_t room = bytes ? room_at(step_below(*bytes - inputs)) : 0;
  const auto [entry, is_new] = row.bodies.try_emplace(room);
  if (is_new) {
    if (auto plan = bytes ? row.search->cheapest(room) : row.search->floor()) {
      const auto body = std::make_shared<Body>(row.graph.body);
      body->least_bytes = inputs + (bytes ? plan->peak_bytes : room_for(plan->least_bytes));
      body->plan = std::make_shared<const Plan>(std::move(*plan));
      entry->second = body;
    }
  }
  return entry->second;
}

std::optional<Plan> Search::at_random(int64_t bytes, std::mt19937_64& random) {
  const auto below = [&](auto count) { return static_cast<int64_t>(random() % count); };
  if (limits_.fixed || !limits_.may_cut || graph_.value_count() == 0) {
    return std::nullopt;
  }
  passes::Strategy strategy{.marks = graph_.marks(), .is_batch = true};
  for (int tries = 0; tries < 8 && may_run_whole_ && (depth_ > 0 || below(4) > 0); ++tries) {
    const auto id = static_cast<ValueId>(below(graph_.value_count()));
    const Shape& sizes = graph_.type(id).geometry.sizes;
    const auto dim = static_cast<int32_t>(below(sizes.size() + 1));
    if (dim < std::ssize(sizes) && sizes[dim] > 1 && !graph_.value(id).is_known) {
      strategy = {
          .marks = passes::trace_back(graph_, id, {dim, static_cast<int32_t>(sizes[dim]), 1}),
          .slides = true,
          .cuts_the_rest = true};
      break;
    }
  }
  const auto cut = cut_by(strategy);
  Form form = limits_.form;
  if (limits_.sharing == nullptr) {
    form.has_locals = below(2) == 0;
    form.parts = depth_ == 0 && below(2) == 0 ? kForms.back().parts : 1;
  }
  const Moves moves{limits_.may_spill, /*remakes=*/true};
  const auto candidate = cut ? make_candidate(*cut, moves, /*nests=*/true, form) : nullptr;
  const auto choice =
      candidate ? candidate->ladder.choose(below(candidate->ladder.rungs().size()), Goal().cost)
                : std::nullopt;
  if (!choice) {
    return std::nullopt;
  }
  const Nester nester = [&](const Script& script, std::optional<int64_t> room) {
    Row& row = row_of(*candidate, script);
    auto plan = row.search->at_random(room.value() - row.graph.body.input_bytes, random);
    auto body = plan ? std::make_shared<Body>(row.graph.body) : nullptr;
    if (body) {
      body->plan = std::make_shared<const Plan>(std::move(*plan));
    }
    return body;
  };
  constexpr int64_t kFewRows = 8;
  const Sizer sizer = [&](int64_t rows) {
    const int64_t size = rows <= kFewRows && below(2) == 0 ? 1 : (rows + 1 + below(rows)) / 4 + 1;
    return std::min(size, limits_.most_at_once(rows));
  };
  Limits limits = limits_;
  limits.bytes = bytes;
  return assemble(candidate->problem, choice->retention, limits, {},
                  candidate->nests ? nester : Nester(), sizer);
}

// NOLINTEND(misc-no-recursion)

}  // namespace wholebatch::plan
