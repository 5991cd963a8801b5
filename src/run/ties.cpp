#include "run/ties.h"

#include <algorithm>
#include <ranges>

namespace wholebatch::run {
namespace {

using plan::Op;
using plan::OpId;
using Result = ir::Signature::Result;
using Relation = ir::Signature::Relation;

template <class Predicate>
bool any_result(const Op& op, Predicate predicate) {
  return op.signature != nullptr && std::ranges::any_of(op.signature->results, predicate);
}

}  // namespace

std::vector<bool> find_tied_ops(const plan::Program& program) {
  const auto may_tie = [&](OpId id) {
    return any_result(program.ops[id], [&](const Result& result) {
      return result.relation == Relation::Selects ||
             (result.relation == Relation::Compares && program.inputs[id].size() > 1);
    });
  };
  if (!program.must_cut_alike && std::ranges::none_of(program.op_ids(), may_tie)) {
    return {};
  }
  const auto decides = [](const Result& result) {
    return result.relation == Relation::Selects || result.relation == Relation::Compares ||
           result.is_discrete;
  };
  std::vector<bool> is_tied(program.ops.size());
  for (const OpId id : std::views::reverse(program.op_ids())) {
    is_tied[id] = is_tied[id] || any_result(program.ops[id], decides);
    for (const plan::SlotId input : program.inputs[id]) {
      // What is combined from pieces is made once, and rounds by the size of the pieces anyway.
      const Op& maker = program.producer(input);
      const bool is_combined =
          !program.slots[input].split && maker.cut && maker.kind != Op::Kind::Gather;
      if (is_tied[id] && !is_combined) {
        is_tied[program.slots[input].op] = true;
      }
    }
  }
  return is_tied;
}

}  // namespace wholebatch::run
