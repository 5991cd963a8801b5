#include "plan/body.h"

#include <map>
#include <tuple>
#include <unordered_map>

namespace wholebatch::plan {
namespace {

using Action = Step::Action;

// NOLINTBEGIN(misc-no-recursion): as deep as views have views, and local values have local operands

class RowBuilder {
 public:
  RowBuilder(const Program& program, passes::Pieces& pieces) : program_(program), pieces_(pieces) {}

  RowGraph run(const Script& script) && {
    for (const Step step : script.steps) {
      if (step.arrives()) {
        const Layout split = program_.slots[step.id].split;
        values_[step.id] = add_input({step.id, split, step.action == Action::Fetch});
      } else if (!step.runs_op()) {
        add_output({step.action, step.id}, values_.at(step.id));
      } else if (const Op& op = program_.ops[step.id]; op.kind == Op::Kind::Gather) {
        add_output({step.action, op.first_result}, piece_of(program_.operands[step.id][0]));
      } else {
        add_call(step);
      }
    }
    return std::move(row_);
  }

 private:
  ValueId add_input(Body::Input input) {
    const Slot& slot = program_.slots[input.slot];
    const Geometry& geometry = slot.type().geometry;
    const auto index = static_cast<NodeId>(row_.body.inputs.size());
    row_.body.inputs.push_back(input);
    if (input.layout && slot.type().device == program_.device) {
      const bool is_slice = slot.split
                                ? !input.is_fetched && geometry.rows_are_outermost(slot.split)
                                : input.layout.outer(geometry.sizes) == 1;
      row_.body.input_bytes += is_slice ? 0 : geometry.bytes() / input.layout.rows;
    }
    const ValueId id = row_.graph.add_leaf(
        pieces_.of_leaf(*slot.signature, slot.result, input.layout), 0, {index, kNone});
    row_.graph.value(id).is_data = slot.is_data;
    return id;
  }

  void add_output(Body::Output output, ValueId value) {
    const auto index = static_cast<NodeId>(row_.body.outputs.size());
    row_.body.outputs.push_back(output);
    row_.graph.add(passes::Pieces::output(), {{value}}, {index, kNone});
  }

  /// Views are in no script, so each is added when it is first read.
  ValueId piece_of(SlotId id) {
    if (!values_.contains(id)) {
      const Op& view = program_.producer(id);
      const ValueId base = piece_of(program_.operands[program_.slots[id].op][0]);
      values_[id] = row_.graph.value_count();
      row_.graph.add(pieces_.of_call(*view.signature, view.cut), {{base}}, view.sources);
    }
    return values_.at(id);
  }

  ValueId operand_of(OpId reader, size_t index) {
    const Op& op = program_.ops[reader];
    const SlotId id = program_.operands[reader][index];
    const Layout layout = op.signature->rule.operand_layout(index, op.cut);
    if (id == kNone) {
      const Stub stub = program_.stubs.at({reader, index});
      return row_.graph.add_stub(pieces_.of_leaf(*stub.signature, stub.result, layout));
    }
    if (program_.slots[id].split) {
      return piece_of(id);
    }
    if (program_.is_local(id)) {
      return local_value(id);
    }
    const auto [entry, is_new] = wholes_.try_emplace({id, layout.dim, layout.rows, layout.inner});
    return is_new ? entry->second = add_input({id, layout}) : entry->second;
  }

  /// Each reader gets nodes of its own. See Note [Local values].
  ValueId local_value(SlotId id) {
    if (!locals_.contains(id)) {
      const OpId maker = program_.slots[id].op;
      std::vector<ValueId> operands;
      while (operands.size() < program_.operands[maker].size()) {
        operands.push_back(operand_of(maker, operands.size()));
      }
      locals_[id] = row_.graph.value_count();
      const Op& op = program_.ops[maker];
      row_.graph.add(pieces_.of_call(*op.signature, {}), operands, op.sources);
    }
    return locals_.at(id);
  }

  void add_call(Step step) {
    locals_.clear();
    const Op& op = program_.ops[step.id];
    const Signature& piece = pieces_.of_call(*op.signature, op.cut);
    std::vector<ValueId> operands;
    while (operands.size() < piece.operands.size()) {
      operands.push_back(operand_of(step.id, operands.size()));
    }
    ValueId value = row_.graph.value_count();
    row_.graph.add(piece, operands, op.sources);
    for (const SlotId slot : program_.results(step.id)) {
      values_[slot] = value;
      if (step.action == Action::Reduce && program_.slots[slot].total != kNone) {
        add_output({step.action, slot}, value);
      }
      ++value;
    }
  }

  const Program& program_;
  passes::Pieces& pieces_;
  RowGraph row_;
  std::unordered_map<SlotId, ValueId> values_;
  std::unordered_map<SlotId, ValueId> locals_;
  std::map<std::tuple<SlotId, int32_t, int32_t, int64_t>, ValueId> wholes_;
};

// NOLINTEND(misc-no-recursion)

}  // namespace

RowGraph make_row_graph(const Program& program, const Script& script, passes::Pieces& pieces) {
  return RowBuilder(program, pieces).run(script);
}

}  // namespace wholebatch::plan
