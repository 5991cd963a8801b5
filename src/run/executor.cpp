#include "run/executor.h"

#include "aten/internals.h"
#include "run/courier.h"
#include "run/invoke.h"
#include "run/total.h"

namespace wholebatch::run {
namespace {

using plan::Op;
using plan::Slot;
using plan::SlotId;
using plan::Step;
using Action = Step::Action;

// Note [Reuse]
// Memory is overwritten only through a tensor that nothing else holds, which is checked on the
// spot. The plan merely says when a slot lets go. So a wrong plan could cost memory, but no value.
class Executor final : private Wholes {
 public:
  Executor(const plan::Plan& plan, const Bindings& bindings, const Resources& resources)
      : plan_(plan),
        program_(*plan.program),
        bindings_(bindings),
        resources_(resources),
        states_(program_.slots.size()) {
    for (const Op& op : program_.ops) {
      if (op.kind == Op::Kind::Leaf) {
        states_[op.first_result].whole = bindings.leaves[op.source];
      }
    }
  }

  std::vector<at::Tensor> run() && {
    for (const Step& step : plan_.steps) {
      if (step.action == Action::Sweep) {
        run_sweep(plan_.sweeps[step.id]);
      } else {
        run_step(step);
      }
      let_go(step);
    }
    std::vector<at::Tensor> roots;
    roots.reserve(program_.roots.size());
    for (const SlotId root : program_.roots) {
      roots.push_back(whole(root));
    }
    return roots;
  }

 private:
  struct State {
    /// For a split slot, what was set aside for later sweeps.
    Data whole;
    at::Tensor piece;
    Total total;
    /// The geometry of a piece of `piece_rows` rows.
    ir::Geometry piece_geometry;
    int64_t piece_rows = 0;
  };

  bool in_sweep() const { return rows_.count > 0; }
  /// The current micro-batch, counted from this process's first row.
  Rows own_rows() const { return {rows_.begin - own_.begin, rows_.count}; }

  Total& total(SlotId id) override { return states_[id].total; }

  TensorType type(SlotId id) const {
    return as_kernel(*program_.slots[id].signature).result_type(program_.slots[id].result);
  }

  const Element& element(SlotId id) const {
    return as_kernel(*program_.slots[id].signature).elements[program_.slots[id].result];
  }

  const ir::Geometry& geometry(SlotId id) {
    const Slot& slot = program_.slots[id];
    if (!slot.split) {
      return slot.type().geometry;
    }
    State& state = states_[id];
    if (std::exchange(state.piece_rows, rows_.count) != rows_.count) {
      state.piece_geometry = slot.type().geometry.piece(slot.split, rows_.count);
    }
    return state.piece_geometry;
  }

  at::Tensor shown(SlotId id, const at::Tensor& buffer) {
    TORCH_INTERNAL_ASSERT(buffer.defined(), "wholebatch: a result of ",
                          program_.slots[id].signature->name, " is missing");
    return program_.slots[id].buffer == id ? buffer : alias(buffer, geometry(id), element(id));
  }

  at::Tensor whole(SlotId id) { return shown(id, states_[program_.slots[id].buffer].whole.tensor); }
  at::Tensor piece(SlotId id) { return shown(id, states_[program_.slots[id].buffer].piece); }

  void let_go(const Step& step) {
    for (const SlotId id : step.dying) {
      if (in_sweep()) {
        states_[id].piece.reset();
      } else {
        states_[id].whole = {};
      }
    }
  }

  void run_sweep(const plan::Sweep& sweep) {
    Courier* const courier = resources_.courier;
    own_ = sweep.own;
    for (int64_t begin = own_.begin; begin < own_.end(); begin += sweep.micro_batch) {
      rows_ = {begin, std::min(sweep.micro_batch, own_.end() - begin)};
      const bool sends = courier != nullptr && begin + rows_.count == own_.end();
      for (const Step& step : sweep.steps) {
        run_step(step);
        let_go(step);
        if (sends && step.action == Action::Reduce) {
          courier->note_reduced(step.id, *this);
        }
      }
    }
    rows_ = {};
    own_ = {};
    if (courier != nullptr) {
      courier->finish_round(*this);
    }
  }

  void run_step(const Step& step) {
    resources_.poll();
    switch (step.action) {
      case Action::Keep:
        keep(step.id);
        break;
      case Action::Load:
        states_[step.id].piece =
            take_dense_rows(whole(step.id), program_.slots[step.id].own_layout(), own_rows());
        break;
      case Action::Spill:
        spill(step.id);
        break;
      case Action::Fetch:
        fetch(step.id);
        break;
      default:
        run_op(step);
    }
    if (own_rows().begin == 0) {  // Later micro-batches repeat the first.
      resources_.memory.check();
    }
  }

  /// The tensor that a slot's micro-batches are copied into. A split slot's has only our rows.
  const at::Tensor& gathered(SlotId id) override {
    at::Tensor& target = states_[id].whole.tensor;
    if (!target.defined()) {
      const ir::Layout split = program_.slots[id].split;
      const TensorType dense = type(id).densified();
      target =
          allocate(split ? dense.geometry.piece(split, own_.count) : dense.geometry, dense.element);
    }
    return target;
  }

  void keep(SlotId id) {
    put_rows(gathered(id), program_.slots[id].own_layout(), own_rows(), piece(id));
  }

  void spill(SlotId id) {
    const Slot& slot = program_.slots[id];
    Data& data = states_[id].whole;
    const bool is_new = !data.blob;
    if (is_new) {
      const int64_t bytes = slot.type().geometry.bytes();
      data.blob =
          resources_.spill->reserve(slot.split ? bytes / slot.split.rows * own_.count : bytes);
    }
    if (in_sweep()) {
      write_rows(*data.blob, slot.own_layout(), own_rows(), piece(id));
      return;
    }
    if (is_new) {
      data.blob->write(0, data.tensor);
    }
    data.tensor.reset();
  }

  void fetch(SlotId id) {
    State& state = states_[id];
    if (in_sweep()) {
      state.piece = allocate(geometry(id), element(id));
      read_rows(*state.whole.blob, program_.slots[id].own_layout(), own_rows(), state.piece);
    } else {
      const TensorType dense = type(id).densified();
      state.whole.tensor = allocate(dense.geometry, dense.element);
      state.whole.blob->read(0, state.whole.tensor);
    }
  }

  void run_op(const Step& step) {
    const Op& op = program_.ops[step.id];
    const SlotId result = op.first_result;
    if (op.kind == Op::Kind::Gather) {
      const SlotId source = op.operands[0];
      put_rows(gathered(result), program_.slots[source].split, rows_, piece(source));
    } else if (op.kind == Op::Kind::Term) {
      at::Tensor term = whole(op.operands[0]);
      let_go(step);
      if (resources_.courier == nullptr ||
          resources_.courier->adds_terms_to(program_.slots[result].total)) {
        total_of(result).add(std::move(term), type(result), ir::Combiner::Sum);
      }
    } else if (op.kind == Op::Kind::Total) {
      states_[result].whole.tensor = std::move(states_[result].total).finish(type(result));
    } else {
      try {
        compute(step, op);
      } catch (c10::Error& error) {
        error.add_context("wholebatch: while running " + op.signature->name);
        throw;
      }
    }
  }

  Total& total_of(SlotId term) { return states_[program_.slots[term].total].total; }

  at::Tensor operand(const Op& op, size_t index) {
    const SlotId id = op.operands[index];
    if (id == ir::kNone) {
      return {};
    }
    if (program_.slots[id].split) {
      return piece(id);
    }
    const ir::Layout layout = op.signature->rule.operand_layout(index, op.cut);
    if (states_[id].whole.is_own_rows) {
      TORCH_INTERNAL_ASSERT(layout, "wholebatch: one process's rows were taken for all");
      return take_rows(whole(id), {layout.dim, static_cast<int32_t>(own_.count), 1}, own_rows());
    }
    return layout ? take_rows(whole(id), layout, rows_) : whole(id);
  }

  void compute(const Step& step, const Op& op) {
    const Kernel& kernel = as_kernel(*op.signature);
    Invocation call{kernel, bindings_.scalars[op.source], op.cut, rows_, {}, {}};
    for (size_t i = 0; i < op.operands.size(); ++i) {
      call.operands.push_back(operand(op, i));
    }
    for (int32_t r = 0; r < op.result_count; ++r) {
      call.geometries.push_back(&geometry(op.first_result + r));
    }
    let_go(step);  // See Note [Reuse].

    const bool reduces = step.action == Action::Reduce;
    call.is_partial = reduces;
    if (reduces && kernel.accumulates) {
      if (const at::Tensor total = total_of(op.first_result).view(type(op.first_result));
          can_accumulate(call, total)) {
        invoke_accumulating(std::move(call), total);
        return;
      }
    }
    Tensors results = invoke(std::move(call));
    for (int32_t r = 0; r < op.result_count; ++r) {
      const SlotId id = op.first_result + r;
      if (program_.slots[id].split) {
        states_[id].piece = std::move(results[r]);
      } else if (!in_sweep()) {
        states_[id].whole.tensor = std::move(results[r]);
      } else if (reduces && program_.slots[id].total != ir::kNone) {
        total_of(id).add(std::move(results[r]), type(id), kernel.rule.combiners[r]);
      }
    }
  }

  const plan::Plan& plan_;
  const plan::Program& program_;
  const Bindings& bindings_;
  const Resources& resources_;
  std::vector<State> states_;
  /// The current micro-batch. Empty between sweeps.
  Rows rows_;
  /// This process's rows of the current sweep.
  plan::Share own_;
};

}  // namespace

std::vector<at::Tensor> execute(const plan::Plan& plan, const Bindings& bindings,
                                const Resources& resources) {
  const KernelScope scope;
  const Enforcement enforcement(resources.memory);
  return Executor(plan, bindings, resources).run();
}

}  // namespace wholebatch::run
