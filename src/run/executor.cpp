#include "run/executor.h"

#include <c10/util/hash.h>

#include <unordered_map>

#include "aten/convolution.h"
#include "aten/internals.h"
#include "aten/storage.h"
#include "plan/halo.h"
#include "run/compiled_region.h"
#include "run/invoke.h"
#include "run/layouts.h"
#include "run/transfer.h"

namespace wholebatch::run {
namespace {

using plan::Cover;
using plan::Op;
using plan::OpId;
using plan::Slot;
using plan::SlotId;
using plan::Step;
using Action = Step::Action;

/// Whether a sweep around this one combines the result with those of other rows.
bool is_term_outside(const ir::Signature* signature, int32_t result) {
  for (; signature->whole; signature = signature->whole.get()) {
    if (signature->whole_cut &&
        !signature->whole->rule.result_layout(result, signature->whole_cut)) {
      return true;
    }
  }
  return false;
}

// NOLINTBEGIN(misc-no-recursion): as deep as sweeps nest

// Note [Reuse]
// Memory is overwritten only through a tensor that nothing else holds, which is checked on the
// spot. The plan merely says when a slot lets go. So a wrong plan could cost memory, but no value.
class Executor final : private Wholes, private Pieces {
 public:
  /// `outer` is the executor of the sweep whose body this plan is, if it is one.
  Executor(const plan::Plan& plan, std::span<const Data> leaves, const Bindings& bindings,
           const Resources& resources, Executor* outer = nullptr)
      : plan_(plan),
        program_(*plan.program),
        bindings_(bindings),
        resources_(resources),
        outer_(outer),
        exchange_(outer == nullptr ? resources.exchange : nullptr),
        states_(program_.slots.size()) {
    if (outer == nullptr && !resources.repeats_bits) {
      channels_last_ = find_channels_last(plan);
    }
    for (const Op& op : program_.ops) {
      if (op.kind == Op::Kind::Leaf) {
        states_[op.first_result].whole = leaves[op.sources[0]];
      }
    }
  }

  std::vector<at::Tensor> run() && {
    for (size_t index = 0; const Step step : plan_.script.steps) {
      dying_ = plan_.script.dying[index++];
      step.action == Action::Sweep ? run_sweep(step.id) : run_step(step, {});
      let_go();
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
    /// Those that the piece has.
    Rows rows;
    Total total;
  };

  /// A type, whether its channels are last, a layout, and a number of rows.
  using PieceKey = std::tuple<const void*, bool, int32_t, int32_t, int64_t, int64_t>;

  bool in_sweep() const { return sweep_ != nullptr; }

  /// Where the axis lies in a tensor that has only this process's rows of a split slot.
  ir::Layout own_layout(SlotId id) const {
    ir::Layout layout = program_.slots[id].split;
    layout.rows = exchange_ != nullptr ? static_cast<int32_t>(sweep_->own.count) : layout.rows;
    return layout;
  }

  Rows own_rows(Rows rows) const { return {rows.begin - sweep_->own.begin, rows.count}; }

  Total& total(SlotId id) override { return states_[id].total; }
  Total& total_of(SlotId term) { return total(program_.slots[term].total); }

  /// See Note [Channels last].
  bool has_channels_last(SlotId id) const { return !channels_last_.empty() && channels_last_[id]; }

  /// See Note [Wide partials].
  TensorType type(SlotId id) const {
    const Slot& slot = program_.slots[id];
    const Kernel& kernel = as_kernel(slot.signature->origin());
    TensorType type{slot.type().geometry, kernel.elements[slot.result]};
    if (has_channels_last(id)) {
      type.geometry = with_channels_last(std::move(type.geometry));
    }
    return is_term_outside(slot.signature, slot.result)
               ? Total::accumulator_type(std::move(type), kernel.rule.combiners[slot.result])
               : type;
  }

  /// Of a whole slot, or of so many rows of a split one.
  const ir::Geometry& geometry(SlotId id, int64_t rows) {
    const Slot& slot = program_.slots[id];
    if (!slot.split) {
      return slot.type().geometry;
    }
    const auto [entry, is_new] =
        geometries_.try_emplace({&slot.type(), has_channels_last(id), slot.split.dim,
                                 slot.split.rows, slot.split.inner, rows});
    if (is_new) {
      const ir::Geometry piece = slot.type().geometry.piece(slot.split, rows);
      entry->second = has_channels_last(id) ? with_channels_last(piece) : piece;
    }
    return entry->second;
  }

  at::Tensor shown(SlotId id, const at::Tensor& buffer, int64_t rows) {
    const Slot& slot = program_.slots[id];
    TORCH_INTERNAL_ASSERT(buffer.defined(), "wholebatch: a result of ", slot.signature->name,
                          " is missing");
    return slot.buffer == id ? buffer
                             : alias(buffer, geometry(id, rows),
                                     as_kernel(slot.signature->origin()).elements[slot.result]);
  }

  at::Tensor whole(SlotId id) {
    return shown(id, states_[program_.slots[id].buffer].whole.tensor, 0);
  }

  /// The piece at hand may have more rows. See Note [Halos].
  at::Tensor piece(SlotId id, Rows rows) {
    const State& state = states_[program_.slots[id].buffer];
    at::Tensor all = shown(id, state.piece, state.rows.count);
    if (rows == state.rows) {
      return all;
    }
    TORCH_INTERNAL_ASSERT(state.rows.begin <= rows.begin && rows.end() <= state.rows.end());
    ir::Layout layout = program_.slots[id].split;
    layout.rows = static_cast<int32_t>(state.rows.count);
    return take_rows(all, layout, {rows.begin - state.rows.begin, rows.count});
  }

  /// These rows of a whole slot.
  at::Tensor slice(SlotId id, ir::Layout layout, Rows rows) {
    if (states_[id].whole.is_own_rows) {
      TORCH_INTERNAL_ASSERT(layout, "wholebatch: one process's rows were taken for all");
      return take_rows(whole(id), {layout.dim, static_cast<int32_t>(sweep_->own.count), 1},
                       own_rows(rows));
    }
    return layout ? take_rows(whole(id), layout, rows) : whole(id);
  }

  void let_go() {
    for (const SlotId id : dying_) {
      if (in_sweep() && program_.slots[id].split) {
        states_[id].piece.reset();
      } else {
        states_[id].whole = {};
      }
    }
  }

  void run_sweep(int32_t index) {
    const plan::Sweep& sweep = plan_.sweeps[index];
    const auto dying = dying_;
    if (!writer_) {
      writer_.emplace(plan_.writer());
    }
    plan::Script script = writer_->write(index);
    // A body does not see all the comparisons of the plan around it.
    const bool may_compile = outer_ == nullptr || (outer_->finder_ && !outer_->finder_->has_ties());
    if (resources_.compiler != nullptr && !resources_.repeats_bits && may_compile) {
      if (!finder_) {
        finder_.emplace(plan_, resources_.slack);
      }
      regions_ = finder_->find(sweep, script);
      compiled_.clear();
    }
    if (exchange_ != nullptr) {
      exchange_->begin_round();
    }
    sweep_ = &sweep;
    early_steps_.clear();
    for (size_t step = 0; step < script.steps.size() && program_.overlaps; ++step) {
      if (can_start_early(program_, script.steps[step])) {
        early_steps_.push_back(step);
      }
    }
    for (int64_t begin = sweep.own.begin; begin < sweep.own.end(); begin += sweep.micro_batch) {
      rows_ = {begin, std::min(sweep.micro_batch, sweep.own.end() - begin)};
      sweep.body ? run_body(*sweep.body) : run_micro_batch(script);
    }
    sweep_ = nullptr;
    leaving_.reset();
    resources_.memory.check();
    dying_ = dying;
    if (exchange_ != nullptr) {
      exchange_->finish_round(*this);
    }
  }

  void run_micro_batch(const plan::Script& script) {
    const std::vector<Cover>* covers = nullptr;
    if (program_.axes[sweep_->axis].slides) {
      if (!halos_) {
        halos_.emplace(program_);
      }
      covers = &halos_->cover(script, sweep_->rows, rows_);
    }
    const bool sends = exchange_ != nullptr && rows_.end() == sweep_->own.end();
    const auto cover_of = [&](size_t index) {
      return covers != nullptr ? (*covers)[index] : Cover{rows_, rows_};
    };
    auto early = early_steps_.begin();
    auto region = regions_.begin();
    for (size_t index = 0; index < script.steps.size();) {
      if (region != regions_.end() && region->begin == index) {
        index = run_region(script, *region) ? region->end : index;
        ++region;
        continue;
      }
      const Step step = script.steps[index];
      dying_ = script.dying[index];
      if (early == early_steps_.end() || *early != index) {
        run_step(step, cover_of(index));
      } else {  // See Note [Transfers].
        const auto present = arriving_ ? std::move(arriving_) : start(step, cover_of(index).made);
        const int64_t left = sweep_->own.end() - rows_.end();
        if (++early != early_steps_.end()) {
          arriving_ = start(script.steps[*early], cover_of(*early).made);
        } else if (left > 0 && covers == nullptr) {
          arriving_ =
              start(script.steps[early_steps_[0]], {rows_.end(), std::min(left, rows_.count)});
        }
        State& state = states_[step.runs_op() ? program_.ops[step.id].first_result : step.id];
        state.piece = present->finish();
        state.rows = cover_of(index).made;
      }
      let_go();
      if (sends && step.action == Action::Reduce) {
        exchange_->note_reduced(step.id, *this);
      }
      ++index;
    }
  }

  /// See Note [Regions]. A short last micro-batch is compiled only if it is much of the sweep.
  bool run_region(const plan::Script& script, Region region) {
    constexpr int64_t kFewMicroBatches = 4;
    if (rows_.count < sweep_->micro_batch && rows_.count * kFewMicroBatches < sweep_->own.count) {
      return false;
    }
    resources_.poll();
    const auto entry = compiled_.try_emplace({region.begin, rows_.count}, program_, script, region,
                                             static_cast<Pieces&>(*this), *resources_.compiler);
    if (!entry.first->second.run(*this)) {
      return false;
    }
    for (size_t index = region.begin; index < region.end; ++index) {
      dying_ = script.dying[index];
      let_go();
    }
    return true;
  }

  at::Tensor operand_of(OpId id, size_t index) override {
    find_slices(program_.ops[id], rows_);
    return operand(program_.ops[id], index, program_.operands[id][index], {});
  }

  TensorType piece_type(SlotId id) override {
    const Slot& slot = program_.slots[id];
    return {geometry(id, rows_.count), as_kernel(slot.signature->origin()).elements[slot.result]};
  }

  std::span<const c10::IValue> scalars_of(OpId id) override {
    return scalars(program_.ops[id], as_kernel(program_.ops[id].signature->origin()));
  }

  void set_piece(SlotId id, at::Tensor piece) override {
    states_[id].piece = std::move(piece);
    states_[id].rows = rows_;
  }

  /// Of a step that `can_start_early`.
  std::unique_ptr<Transfer> start(Step step, Rows rows) {
    if (!step.runs_op()) {
      return start_fetch(step.id, rows);
    }
    const Op& op = program_.ops[step.id];
    const auto operands = program_.operands[step.id];
    const ir::Layout layout = op.signature->rule.operand_layout(operands.size() - 1, op.cut);
    return start_upload(op.first_result, rows, slice(operands.back(), layout, rows));
  }

  std::unique_ptr<Transfer> start_fetch(SlotId id, Rows rows) {
    return std::make_unique<Transfer>(
        allocate(geometry(id, rows.count), type(id).element), [&](const at::Tensor& piece) {
          read_rows(*states_[id].whole.blob, own_layout(id), own_rows(rows), piece);
        });
  }

  std::unique_ptr<Transfer> start_upload(SlotId id, Rows rows, const at::Tensor& source) {
    return std::make_unique<Transfer>(
        allocate(geometry(id, rows.count), type(id).element),
        [&](const at::Tensor& piece) { piece.copy_(source, /*non_blocking=*/true); });
  }

  // See Note [Nesting].
  void run_body(const plan::Body& body) {
    std::vector<Data> leaves;
    leaves.reserve(body.inputs.size());
    for (const plan::Body::Input& input : body.inputs) {
      leaves.push_back({program_.slots[input.slot].split ? load(input.slot, rows_, input.is_fetched)
                                                         : slice(input.slot, input.layout, rows_)});
    }
    Executor(*body.plan, leaves, bindings_, resources_, this).run();
  }

  /// Takes what an Output op of the present body has computed.
  void receive(int32_t index, at::Tensor row) {
    const auto [action, id] = sweep_->body->outputs[index];
    const Slot& slot = program_.slots[id];
    if (action != Action::Reduce) {
      store(id, rows_, row, action == Action::Spill);
      leaving_.reset();  // The body has no room for it.
    } else if (program_.ops[slot.op].kind == Op::Kind::Gather) {
      put_rows(gathered(id), program_.slots[program_.operands[slot.op][0]].split, rows_, row);
    } else {
      total_of(id).add(std::move(row), type(id), slot.signature->rule.combiners[slot.result]);
    }
  }

  void run_step(Step step, const Cover& cover) {
    resources_.poll();
    if (step.runs_op()) {
      run_op(step, cover);
    } else if (!in_sweep()) {
      step.action == Action::Spill ? spill_whole(step.id) : fetch_whole(step.id);
    } else if (step.arrives()) {
      states_[step.id].piece = load(step.id, cover.made, step.action == Action::Fetch);
      states_[step.id].rows = cover.made;
    } else {
      store(step.id, cover.core, piece(step.id, cover.core), step.action == Action::Spill);
    }
    if (!in_sweep() || rows_.begin == sweep_->own.begin) {  // Later micro-batches repeat the first.
      resources_.memory.check();
    }
  }

  /// The tensor that a slot's micro-batches are copied into. A split slot's has only our rows.
  const at::Tensor& gathered(SlotId id) override {
    at::Tensor& target = states_[id].whole.tensor;
    if (!target.defined()) {
      const ir::Layout split = program_.slots[id].split;
      const TensorType dense = type(id).densified();
      target = allocate(split ? dense.geometry.piece(split, own_layout(id).rows) : dense.geometry,
                        dense.element);
    }
    return target;
  }

  void store(SlotId id, Rows rows, const at::Tensor& piece, bool on_disk) {
    const ir::Layout layout = own_layout(id);
    if (!on_disk) {
      put_rows(gathered(id), layout, own_rows(rows), piece);
      return;
    }
    const TensorType full = type(id);
    const ir::Layout split = program_.slots[id].split;
    std::shared_ptr<Blob>& blob = states_[id].whole.blob;
    if (!blob) {
      blob = resources_.spill->reserve(full.geometry.bytes() / split.rows * layout.rows);
    }
    const ir::Geometry dense = full.geometry.piece(split, rows.count);
    leaving_.reset();
    leaving_.emplace(
        conforms(piece, dense, full.element) ? piece : allocate(dense, full.element).copy_(piece),
        [&](const at::Tensor& from) { write_rows(*blob, layout, own_rows(rows), from); });
    if (!program_.overlaps) {
      leaving_.reset();
    }
  }

  at::Tensor load(SlotId id, Rows rows, bool from_disk) {
    return from_disk ? start_fetch(id, rows)->finish()
                     : take_dense_rows(whole(id), own_layout(id), own_rows(rows));
  }

  void spill_whole(SlotId id) {
    Data& data = states_[id].whole;
    if (!data.blob) {
      data.blob = resources_.spill->reserve(static_cast<int64_t>(data.tensor.nbytes()));
      data.blob->write(0, data.tensor);
    }
    data.tensor.reset();
  }

  void fetch_whole(SlotId id) {
    Data& data = states_[id].whole;
    const TensorType dense = type(id).densified();
    data.tensor = allocate(dense.geometry, dense.element);
    data.blob->read(0, data.tensor);
  }

  void run_op(Step step, const Cover& cover) {
    const Op& op = program_.ops[step.id];
    const SlotId result = op.first_result;
    if (op.kind == Op::Kind::Compute && op.signature->is_remote) {
      run_remote(step.id);
    } else if (op.kind == Op::Kind::Compute) {
      try {
        compute(step, cover);
      } catch (c10::Error& error) {
        error.add_context("wholebatch: while running " + op.signature->name);
        throw;
      }
    } else if (op.kind == Op::Kind::Total) {
      states_[result].whole.tensor = std::move(states_[result].total).finish(type(result));
    } else if (const SlotId source = program_.operands[step.id][0]; op.kind == Op::Kind::Gather) {
      put_rows(gathered(result), program_.slots[source].split, cover.core,
               piece(source, cover.core));
    } else {
      at::Tensor term = whole(source);
      let_go();
      if (op.kind == Op::Kind::Output && outer_ == nullptr) {
        resources_.deliver(op.sources[0], term);
      } else if (op.kind == Op::Kind::Output) {
        outer_->receive(op.sources[0], std::move(term));
      } else if (exchange_ == nullptr || exchange_->adds_terms_to(program_.slots[result].total)) {
        total_of(result).add(std::move(term), type(result), ir::Combiner::Sum);
      }
    }
  }

  void run_remote(OpId id) {
    const Op& op = program_.ops[id];
    const TensorType made = type(op.first_result);
    const at::Tensor result = allocate(made.geometry, made.element);
    const auto operands = program_.operands[id];
    resources_.remote->transfer(bindings_.scalars[op.sources[0]][0].toInt(),
                                operands.empty() ? result : whole(operands[0]));
    states_[op.first_result].whole = {result};
  }

  void compute(Step step, const Cover& cover) {
    const bool reduces = step.action == Action::Reduce;
    if (reduces && cover.made.count > 0 && (cover.made != cover.core || cover.terms.count > 0)) {
      // What it sums must not count the halo that its other results have.
      const auto dying = std::exchange(dying_, {});
      call(step.id, cover.core, cover.terms, /*reduces=*/true);
      dying_ = dying;
      call(step.id, cover.made, {}, /*reduces=*/false);
    } else {
      call(step.id, reduces ? cover.core : cover.made, cover.terms, reduces);
    }
  }

  /// The slices of the sweeps around this one, and then its own.
  void find_slices(const Op& op, Rows rows) {
    slices_.clear();
    if (op.cut) {
      slices_.push_back({&op.signature->rule, op.cut, rows});
    }
    const ir::Signature* signature = op.signature;
    for (const Executor* outer = outer_; outer != nullptr; outer = outer->outer_) {
      if (signature->whole_cut) {
        slices_.push_back({&signature->whole->rule, signature->whole_cut, outer->rows_});
      }
      signature = signature->whole.get();
    }
    std::ranges::reverse(slices_);
  }

  at::Tensor operand(const Op& op, size_t index, SlotId id, Rows terms) {
    if (id == ir::kNone) {
      return {};
    }
    const ir::Layout layout = op.signature->rule.operand_layout(index, op.cut);
    const auto take = [&](Rows rows) {
      return program_.slots[id].split ? piece(id, rows) : slice(id, layout, rows);
    };
    if (!layout) {
      return take({});
    }
    const Rows rows = slices_.back().operand_rows(index);
    if (terms.count == 0 || std::cmp_not_equal(index, slices_.back().factor().terms)) {
      return take(rows);
    }
    // See Note [Halos].
    const at::Tensor own = take(terms);
    const ir::Geometry dense = program_.slots[id].type().geometry.densified();
    at::Tensor padded =
        allocate(dense.piece(layout, rows.count), element_of(own).resolved()).zero_();
    put_rows(padded, {layout.dim, static_cast<int32_t>(rows.count), layout.inner},
             {terms.begin - rows.begin, terms.count}, own);
    return padded;
  }

  std::span<const c10::IValue> scalars(const Op& op, const Kernel& kernel) {
    if (kernel.call.scalar_arguments.empty()) {
      return {};
    }
    const auto first = bindings_.scalars[op.sources[0]];
    if (op.sources[1] == ir::kNone) {
      return first;
    }
    scalars_.assign(first.begin(), first.end());
    std::ranges::copy(bindings_.scalars[op.sources[1]], std::back_inserter(scalars_));
    return scalars_;
  }

  /// See Note [Local values].
  void call(OpId id, Rows rows, Rows terms, bool reduces) {
    const auto dying = dying_;
    for (const auto& [op, unneeded] : program_.local_steps(id)) {
      dying_ = unneeded;
      call_kernel(op, {}, {}, /*reduces=*/false);
    }
    dying_ = dying;
    call_kernel(id, rows, terms, reduces);
    for (const SlotId operand : program_.operands[id]) {
      if (program_.is_local(operand)) {
        states_[program_.slots[operand].buffer].whole = {};
      }
    }
  }

  void call_kernel(OpId id, Rows rows, Rows terms, bool reduces) {
    const Op& op = program_.ops[id];
    const Kernel& kernel = as_kernel(op.signature->origin());
    find_slices(op, rows);
    Invocation call{kernel, scalars(op, kernel), slices_, {}, {}, reduces};
    for (const SlotId slot : program_.operands[id]) {
      call.operands.push_back(operand(op, call.operands.size(), slot, terms));
    }
    const auto rows_of = [&](int32_t result) {
      const bool is_split = static_cast<bool>(program_.slots[op.first_result + result].split);
      return is_split ? slices_.back().result_rows(result) : Rows{};
    };
    for (int32_t r = 0; r < op.result_count; ++r) {
      call.geometries.push_back(&geometry(op.first_result + r, rows_of(r).count));
      call.is_partial |= is_term_outside(op.signature, r);
    }
    // A backward kernel takes its order from the forward's input, of which it reads no more.
    if (has_channels_last(op.first_result) && call.operands.size() > 1 &&
        !call.operands[1].defined() &&
        kernel.call.operand_types[1].geometry.sizes == kernel.results[0].geometry.sizes) {
      call.operands[1] = allocate(*call.geometries[0], kernel.call.operand_types[1].element);
    }
    let_go();  // See Note [Reuse].

    if (reduces && kernel.accumulates) {
      if (const at::Tensor total = total_of(op.first_result).view(type(op.first_result));
          can_accumulate(call, total)) {
        invoke_accumulating(std::move(call), total);
        return;
      }
    }
    const bool is_trial = tries_algorithms(call);
    Tensors results =
        kernel.uploads
            ? Tensors{start_upload(op.first_result, rows_of(0), call.operands.back())->finish()}
            : invoke(std::move(call));
    if (is_trial) {
      resources_.memory.excuse_workspace();
    }
    for (int32_t r = 0; r < op.result_count; ++r) {
      const SlotId slot = op.first_result + r;
      at::Tensor& result = results[r];
      if (result.defined() && is_term_outside(op.signature, r)) {
        result = result.to(type(slot).element.dtype);
      }
      if (program_.slots[slot].split) {
        states_[slot].piece = std::move(result);
        states_[slot].rows = rows_of(r);
      } else if (!in_sweep() || op.kind == Op::Kind::Local) {
        states_[slot].whole = {std::move(result)};
      } else if (reduces && program_.slots[slot].total != ir::kNone) {
        total_of(slot).add(std::move(result), type(slot), kernel.rule.combiners[r]);
      }
    }
  }

  const plan::Plan& plan_;
  const plan::Program& program_;
  const Bindings& bindings_;
  const Resources& resources_;
  Executor* outer_;
  Exchange* exchange_;
  std::vector<State> states_;
  std::vector<bool> channels_last_;
  std::unordered_map<PieceKey, ir::Geometry, c10::hash<PieceKey>> geometries_;
  std::optional<plan::ScriptWriter> writer_;
  std::optional<plan::Halos> halos_;
  std::optional<RegionFinder> finder_;
  /// Those of the present sweep, and by its first step and the rows, each one's compiled form.
  std::vector<Region> regions_;
  std::map<std::pair<size_t, int64_t>, CompiledRegion> compiled_;

  /// The present sweep and its micro-batch. Null between sweeps.
  const plan::Sweep* sweep_ = nullptr;
  Rows rows_;
  /// What the present step lets go of.
  std::span<const SlotId> dying_;
  /// The steps of the present sweep that can start early, and the transfers that are under way.
  std::vector<size_t> early_steps_;
  std::unique_ptr<Transfer> arriving_;
  std::optional<Transfer> leaving_;
  std::vector<ir::Slice> slices_;
  std::vector<c10::IValue> scalars_;
};

// NOLINTEND(misc-no-recursion)

}  // namespace

std::vector<at::Tensor> execute(const plan::Plan& plan, const Bindings& bindings,
                                const Resources& resources) {
  const KernelScope scope;
  const Enforcement enforcement(resources.memory);
  resources.memory.excuse_workspace();  // An earlier run may have failed with some.
  const bool reads_pinned = resources.memory.device().is_cuda() &&
                            std::ranges::any_of(bindings.leaves, [](const Data& leaf) {
                              return leaf.tensor.defined() && is_pinned(leaf.tensor.storage());
                            });
  const auto release_inputs = [&] {
    if (reads_pinned) {  // Their owner may fill them again from here on.
      await_transfers(resources.memory.device());
    }
  };
  std::vector<at::Tensor> roots;
  try {
    roots = Executor(plan, bindings.leaves, bindings, resources).run();
  } catch (...) {
    release_inputs();
    throw;
  }
  release_inputs();
  return roots;
}

}  // namespace wholebatch::run
