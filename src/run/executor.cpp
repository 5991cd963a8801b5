#include "run/executor.h"

#include "aten/internals.h"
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
class Executor {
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
    plan::Geometry piece_geometry;
    int64_t piece_rows = 0;
  };

  bool in_sweep() const { return rows_.count > 0; }

  TensorType type(SlotId id) const {
    return as_kernel(*program_.slots[id].signature).result_type(program_.slots[id].result);
  }

  const Element& element(SlotId id) const {
    return as_kernel(*program_.slots[id].signature).elements[program_.slots[id].result];
  }

  const plan::Geometry& geometry(SlotId id) {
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
    for (int64_t begin = 0; begin < sweep.rows; begin += sweep.micro_batch) {
      rows_ = {begin, std::min(sweep.micro_batch, sweep.rows - begin)};
      for (const Step& step : sweep.steps) {
        run_step(step);
        let_go(step);
      }
    }
    rows_ = {};
  }

  void run_step(const Step& step) {
    resources_.poll();
    switch (step.action) {
      case Action::Keep:
        collect(step.id, step.id);
        break;
      case Action::Load:
        states_[step.id].piece =
            take_dense_rows(whole(step.id), program_.slots[step.id].split, rows_);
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
    if (rows_.begin == 0) {  // Later micro-batches repeat the first.
      resources_.memory.check();
    }
  }

  /// Copies the micro-batch of one slot into its place in another's whole tensor.
  void collect(SlotId from, SlotId into) {
    at::Tensor& target = states_[into].whole.tensor;
    if (!target.defined()) {
      const TensorType dense = type(into).densified();
      target = allocate(dense.geometry, dense.element);
    }
    put_rows(target, program_.slots[from].split, rows_, piece(from));
  }

  void spill(SlotId id) {
    Data& data = states_[id].whole;
    const bool is_new = !data.blob;
    if (is_new) {
      data.blob = resources_.spill->reserve(program_.slots[id].type().geometry.bytes());
    }
    if (in_sweep()) {
      write_rows(*data.blob, program_.slots[id].split, rows_, piece(id));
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
      read_rows(*state.whole.blob, program_.slots[id].split, rows_, state.piece);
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
      collect(op.operands[0], result);
    } else if (op.kind == Op::Kind::Term) {
      at::Tensor term = whole(op.operands[0]);
      let_go(step);
      total_of(result).add(std::move(term), type(result), plan::Combiner::Sum);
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
    if (id == plan::kNone) {
      return {};
    }
    if (program_.slots[id].split) {
      return piece(id);
    }
    const plan::Layout layout = op.signature->rule.operand_layout(index, op.cut);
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
    if (reduces && kernel.accumulate != nullptr) {
      if (const at::Tensor total = total_of(op.first_result).view(type(op.first_result));
          total.defined()) {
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
      } else if (reduces && program_.slots[id].total != plan::kNone) {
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
};

}  // namespace

std::vector<at::Tensor> execute(const plan::Plan& plan, const Bindings& bindings,
                                const Resources& resources) {
  const KernelScope scope;
  const Enforcement enforcement(resources.memory);
  return Executor(plan, bindings, resources).run();
}

}  // namespace wholebatch::run
