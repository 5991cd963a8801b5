#include "wholebatch/block.h"

#include "aten/internals.h"
#include "block/evaluator.h"
#include "block/global_batch.h"
#include "record/recorder.h"

namespace wholebatch {
namespace {

using record::Tracked;

constexpr const char* kDroppedMessage =
    "wholebatch: this tensor was dropped when its budget block ended, because it was too large to "
    "keep unasked. Name it inside the block, as in wholebatch.keep(logits), or reduce it there.";
constexpr const char* kSpreadMessage =
    "wholebatch: this tensor was dropped when its budget block ended. With batch_across, the rows "
    "of all processes are gathered only if asked: name it inside the block, as in "
    "wholebatch.keep(logits), or reduce it there.";
constexpr const char* kFailedMessage =
    "wholebatch: this tensor has no data, because the budget block that made it raised or was only "
    "planned. Run the step again; wholebatch.keep holds a value of a block that ends well.";
constexpr const char* kBackwardMessage =
    "wholebatch: backward() was called after the budget block had ended, and the batch's "
    "activations do not outlive it. Call backward() inside the block, or detach() this tensor.";

/// What a placeholder takes of host memory: its tensor, storage, message and record.
constexpr int64_t kBytesPerStorage = 640;

Survivors::Group joined(Survivors::Group group, const Survivors::Group& more) {
  group.insert(group.end(), more.begin(), more.end());
  return group;
}

}  // namespace

struct Block::Parts final : record::Runner {
  Parts(Options chosen, Frontend& host) : options(std::move(chosen)), frontend(host) {
    if (options.batch_across != nullptr) {
      peers = std::make_unique<Peers>(*options.batch_across, trace, frontend);
      batches = std::make_unique<GlobalBatches>(*peers, trace, storages, recorder);
      evaluator.set_peers(peers.get());
      account.set_owner(dist::rank_name(peers->meetings().rank()));
    }
  }

  std::vector<at::Tensor> read(std::span<const ir::ValueId> values,
                               const std::string& cause) override {
    std::vector<at::Tensor> data =
        evaluator.read({values.begin(), values.end()}, cause, [&] { return due(); });
    const KernelScope scope;
    for (at::Tensor& tensor : data) {
      if (!tensor.storage().resizable()) {
        tensor = tensor.clone();  // An input's memory is only borrowed.
      }
    }
    return data;
  }

  void use_device(at::Device device) override { account.use_device(device); }
  void ran_whole(const record::Site& site) override { reporter.note_whole_op(site); }
  void drew_by_counter() override { reporter.note_counter_draw(); }

  void drew_at_once(std::span<const at::Tensor> results) override {
    if (peers) {
      announcing([&] { peers->share_draw(results); });
    }
  }

  /// Runs a part of the block in which any other processes are waiting for this one.
  void announcing(const std::function<void()>& body) const {
    peers ? peers->meetings().announcing(body) : body();
  }

  Survivors survivors() {
    Survivors found = find_survivors(storages, trace, journal, kept, account.budget());
    if (peers) {
      found.optional.clear();
    }
    return found;
  }

  /// What exit would compute from the batch, less what autograd is merely saving for later.
  Evaluator::Values due() {
    Survivors wanted = survivors();
    if (journal.gradients().empty()) {
      std::erase_if(wanted.optional,
                    [](const Tracked* tracked) { return tracked->differentiates_batch; });
    }
    Evaluator::Values values =
        values_of(joined(joined(wanted.required, wanted.large), wanted.optional));
    std::erase_if(values,
                  [&](ir::ValueId id) { return trace.descent(id) != record::Descent::Data; });
    return values;
  }

  /// Runs `body` under the budget. `what` is blamed if that is not enough.
  template <class Body>
  auto budgeted(const std::string& what, const Body& body) {
    try {
      graph_bytes = std::max(
          graph_bytes, trace.bytes() + kBytesPerStorage * static_cast<int64_t>(storages.size()));
      account.set_graph_bytes(graph_bytes);
      const run::Enforcement enforcement(account.memory());
      if (account.device().is_cpu() && account.spent() > account.budget()) {
        throw account.error(account.spent(),
                            "the recorded step and the tensors made in the block so far",
                            "Raise the budget.");
      }
      return body();
    } catch (const run::Overrun& overrun) {
      throw blame(what, overrun);
    } catch (const std::exception& error) {
      if (run::Overrun::is_behind(error)) {
        throw blame(what, run::Overrun(0));
      }
      throw;
    }
  }

  /// Runs `body`, which gives the tensor its data.
  void settling(const at::Tensor& tensor, const std::string& cause,
                const std::function<void()>& body) {
    // The gradient of a selection that also returns indices follows those, and has no ties.
    const auto is_bare_selection = [&](const record::Segment& segment) {
      const ir::Graph& graph = trace.graph();
      return graph.has_ties(segment.value) &&
             std::ranges::all_of(graph.producer(graph.buffer(segment.value)).results,
                                 &ir::Signature::Result::has_ties);
    };
    const Tracked* tracked = storages.find(tensor);
    const bool has_ties = tracked != nullptr && tracked->differentiates_batch &&
                          std::ranges::any_of(tracked->segments, is_bare_selection);
    budgeted(cause, body);
    if (has_ties) {
      evaluator.fix_tied_cuts();
    }
  }

  BudgetError blame(const std::string& what, const run::Overrun& overrun) const {
    return account.error(overrun, what + " at " + frontend.where() + ", which has to run at once");
  }

  /// Computes the first group that fits, and gives its storages their data.
  void realise(const std::vector<Survivors::Group>& choices,
               const std::function<void()>& last_check) {
    // Nothing may free a storage between here and its data.
    std::vector<c10::Storage> alive;
    std::ranges::transform(choices[0], std::back_inserter(alive), &Tracked::live_storage);
    std::vector<Evaluator::Values> values;
    std::ranges::transform(choices, std::back_inserter(values), values_of);
    Evaluator::Outcome outcome = evaluator.finish(std::move(values), /*rehearse=*/false);

    std::vector<std::pair<Tracked*, std::vector<at::Tensor>>> writes;
    auto next = std::make_move_iterator(outcome.data.begin());
    for (Tracked* tracked : choices[outcome.choice]) {
      const auto count = std::ssize(tracked->segments);
      std::vector<at::Tensor> data(next, next + count);
      next += count;
      if (tracked->birth == Tracked::Birth::Before) {
        writes.emplace_back(tracked, std::move(data));
      } else {
        storages.install(*tracked, std::move(data));
      }
    }
    last_check();
    // The point of no return: what follows only copies, and cannot fail.
    for (auto& [tracked, data] : writes) {
      storages.install(*tracked, std::move(data));
    }
  }

  std::vector<Survivors::Group> exit_choices() {
    const Survivors wanted = survivors();
    const Survivors::Group whole = joined(wanted.required, wanted.large);
    return {joined(whole, wanted.optional), whole, wanted.required};
  }

  /// Ends the block with `body`, which calls its argument just before it changes anything.
  void finish(const std::function<void(const std::function<void()>&)>& body) {
    announcing([&] {
      reporter.warn();
      budgeted("the block's results", [&] {
        if (peers && !options.rehearsal) {
          peers->note_private_gradients(batches->private_gradients(journal, *this));
        }
        body([&] {
          frontend.poll_now();
          if (peers) {
            warn_if_batch_is_unused();
            peers->conclude();
          }
        });
      });
    });
  }

  /// In one process the result of `split` may be ignored, so this is an easy mistake.
  void warn_if_batch_is_unused() {
    if (!peers->own_rows().empty() && std::ranges::none_of(report().phases, &Phase::is_sweep)) {
      frontend.warn(
          "wholebatch: nothing was computed from the global batch. With batch_across, use what "
          "split returns, as in x = wholebatch.split(x).");
    }
  }

  Report report() {
    Report report = reporter.finish(graph_bytes);
    if (peers) {
      const dist::Traffic traffic = peers->meetings().channel().traffic();
      report.collectives = traffic.collectives;
      report.collective_bytes = traffic.bytes;
    }
    return report;
  }

  /// Returns `dim` as a count from the front.
  int64_t check_split(const at::Tensor& tensor, int64_t dim);

  /// A model may have cached these, and must work in the next block.
  void rescue_constants() noexcept {
    kept.clear();
    evaluator.set_peers(nullptr);
    trace.effects().clear();
    options.strict = false;
    try {
      account.set_budget(account.spent() +
                         std::max(account.budget(), account.memory().free_bytes() / 2));
      realise({find_constants(storages, trace)}, [] {});
    } catch (...) {  // NOLINT(bugprone-empty-catch)
      // The error that ended the block is the one to report.
    }
  }

  void forbid_late_backward() {
    for (const Tracked* tracked : storages.all()) {
      if (const at::Tensor tensor = record::revive(tracked->tensor);
          tensor.defined() && (tracked->differentiates_batch || !tracked->segments.empty())) {
        forbid_backward(tensor, kBackwardMessage);
      }
    }
  }

  Options options;
  Frontend& frontend;
  Account account{options.memory};
  record::Trace trace{frontend};
  record::Storages storages{trace};
  record::Journal journal;
  Reporter reporter{options, trace, account, frontend};
  Evaluator evaluator{options, trace, storages, account, reporter, frontend};
  record::Recorder recorder{trace, storages, journal, *this, frontend, options.random};
  /// Both are null without `batch_across`.
  std::unique_ptr<Peers> peers;
  std::unique_ptr<GlobalBatches> batches;
  std::vector<at::Tensor> kept;
  int64_t graph_bytes = 0;
};

Block::Block(const Options& options, Frontend& frontend) {
  options.check();
  parts_ = std::make_unique<Parts>(options, frontend);
}

Block::~Block() { abort(); }

Block::Parts& Block::open() const {
  if (!parts_) {
    throw std::runtime_error("wholebatch: this budget block has ended");
  }
  return *parts_;
}

void Block::dispatch(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Parts& parts = open();
  parts.budgeted(op.operator_name().name, [&] { parts.recorder.dispatch(op, stack); });
  if (parts.batches) {
    parts.batches->note_call(op, stack);
  }
}

int64_t Block::Parts::check_split(const at::Tensor& tensor, int64_t dim) {
  if (!is_strided(tensor)) {
    throw std::invalid_argument(
        "wholebatch: only dense tensors can be split. Call to_dense(), or leave this one out.");
  }
  if (tensor.is_meta()) {
    if (!options.rehearsal) {
      throw std::invalid_argument(
          "wholebatch: the device meta is not supported, since it holds no data. Use the CPU or "
          "CUDA, or ask wholebatch.plan what the step would need.");
    }
    if (!account.device().is_meta()) {
      account.imagine_device();
    }
  } else if (!run::is_supported(tensor.device())) {
    throw std::invalid_argument("wholebatch: the device " + tensor.device().str() +
                                " is not supported. Use the CPU or CUDA, or pass enabled=False.");
  }
  dim = c10::maybe_wrap_dim(dim, tensor.dim(), /*wrap_scalar=*/false);
  if (tensor.size(dim) > INT32_MAX) {
    throw std::invalid_argument(
        "wholebatch: a batch may have at most 2^31 - 1 rows. Split along another dimension.");
  }
  account.use_device(tensor.device());
  return dim;
}

std::vector<at::Tensor> Block::split(std::vector<Batched> members) {
  Parts& parts = open();
  std::vector<Batched*> own;
  for (Batched& member : members) {
    try {
      member.dim = parts.check_split(member.tensor, member.dim);
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(c10::str(error.what(), " This concerns ", member.name, "."));
    }
    if (parts.batches && !parts.batches->is_global(member.tensor)) {
      own.push_back(&member);
    } else {
      parts.budgeted("split", [&] { parts.recorder.split(member.tensor, member.dim); });
    }
  }
  if (!own.empty()) {
    parts.announcing([&] { parts.budgeted("split", [&] { parts.batches->join(own); }); });
  }
  std::vector<at::Tensor> results;
  for (Batched& member : members) {
    parts.reporter.note_split(member.tensor.size(member.dim));
    results.push_back(std::move(member.tensor));
  }
  return results;
}

void Block::keep(const at::Tensor& tensor) { open().kept.push_back(tensor); }

bool Block::is_pending(const at::Tensor& tensor) const {
  return open().storages.is_pending(tensor);
}

int64_t Block::batch_dim(const at::Tensor& tensor) {
  Parts& parts = open();
  return is_pending(tensor) ? parts.trace.graph().value(parts.storages.read(tensor)).batch[0].dim
                            : -1;
}

bool Block::awaits_gradient(const at::Tensor& tensor) {
  const Parts& parts = open();
  return parts.batches && parts.batches->awaits_gradient(tensor);
}

at::Tensor Block::read(const at::Tensor& tensor, const std::string& cause) {
  Parts& parts = open();
  return parts.budgeted(cause, [&] {
    parts.recorder.settle_twins(tensor, cause);
    return is_pending(tensor) ? parts.read({{parts.storages.read(tensor)}}, cause)[0] : tensor;
  });
}

void Block::settle(const at::Tensor& tensor, const std::string& cause) {
  Parts& parts = open();
  parts.settling(tensor, cause, [&] {
    parts.recorder.settle_twins(tensor, cause);
    if (Tracked* tracked = parts.storages.find(tensor)) {
      parts.recorder.settle(*tracked, cause);
    }
  });
}

void Block::expose(const at::Tensor& tensor, const std::string& cause) {
  Parts& parts = open();
  parts.settling(tensor, cause, [&] { parts.recorder.expose(tensor, cause); });
}

void Block::settle_constants() {
  Parts& parts = open();
  std::vector<at::Tensor> tensors;
  for (const Tracked* tracked : find_constants(parts.storages, parts.trace)) {
    const auto is_private = [&](ir::ValueId id) { return !is_shared(parts.trace, id); };
    if (parts.peers &&
        !std::ranges::all_of(tracked->segments, is_private, &record::Segment::value)) {
      continue;  // The other processes may not be forking.
    }
    const c10::Storage storage = tracked->live_storage();
    const TensorType type = bytes_type({}, storage.device());
    tensors.push_back(tensor_over(storage, type.geometry, type.element));
  }
  std::ranges::for_each(tensors, [&](const at::Tensor& tensor) { settle(tensor, "fork"); });
}

void Block::remember_grad(const at::Tensor& tensor) { open().journal.remember_grad(tensor); }

void Block::remember_data(const at::Tensor& tensor) { open().recorder.remember_data(tensor); }

void Block::commit() {
  Parts& parts = open();
  parts.finish([&](const auto& last_check) { parts.realise(parts.exit_choices(), last_check); });
  if (parts.batches) {
    parts.batches->return_gradients();
  }
  report_ = parts.report();
  parts.forbid_late_backward();
  for (Tracked* tracked : parts.storages.all()) {
    record::Storages::drop(*tracked, parts.peers ? kSpreadMessage : kDroppedMessage);
  }
  parts_.reset();
}

void Block::rehearse() {
  Parts& parts = open();
  parts.finish([&](const auto& last_check) {
    std::vector<Evaluator::Values> values;
    std::ranges::transform(parts.exit_choices(), std::back_inserter(values), values_of);
    parts.evaluator.finish(std::move(values), /*rehearse=*/true);
    last_check();
  });
  report_ = parts.report();
}

void Block::abort(const std::exception_ptr& cause) noexcept {
  const std::unique_ptr<Parts> parts = std::move(parts_);
  if (!parts) {
    return;
  }
  if (parts->peers) {
    parts->peers->meetings().announce(cause);
  }
  parts->journal.undo();
  parts->rescue_constants();
  parts->forbid_late_backward();
  for (Tracked* tracked : parts->storages.all()) {
    record::Storages::roll_back(*tracked, kFailedMessage);
  }
}

const Report& Block::report() const { return report_; }

void empty_cache() { run::release_host_pool(); }

}  // namespace wholebatch
