#include "wholebatch/block.h"

#include "block/transaction.h"

namespace wholebatch {
namespace {

using record::Tracked;

/// Throws unless the tensor can be split. Returns its `dim` as a count from the front.
int64_t checked_dim(const Batched& member, const Options& options) {
  const at::Tensor& tensor = member.tensor;
  const auto refuse = [&](const std::string& reason) {
    throw std::invalid_argument(
        c10::str("wholebatch: ", reason, " This concerns ", member.name, "."));
  };
  if (!is_strided(tensor)) {
    refuse("only dense tensors can be split. Call to_dense(), or leave this one out.");
  }
  if (tensor.is_meta() && !options.rehearsal) {
    refuse(
        "the device meta is not supported, since it holds no data. Use the CPU or CUDA, or ask "
        "wholebatch.plan what the step would need.");
  }
  if (!tensor.is_meta() && !run::is_supported(tensor.device())) {
    refuse("the device " + tensor.device().str() +
           " is not supported. Use the CPU or CUDA, or pass enabled=False.");
  }
  const int64_t dim = c10::maybe_wrap_dim(member.dim, tensor.dim(), /*wrap_scalar=*/false);
  if (tensor.size(dim) > INT32_MAX) {
    refuse("a batch may have at most 2^31 - 1 rows. Split along another dimension.");
  }
  return dim;
}

/// An empty tensor, for calls that concern only its storage.
at::Tensor handle_to(const c10::Storage& storage) {
  const TensorType type = bytes_type({}, storage.device());
  return tensor_over(storage, type.geometry, type.element);
}

}  // namespace

Block::Block(const Options& options, Frontend& frontend) {
  options.check();
  parts_ = std::make_unique<BlockParts>(options, frontend);
}

Block::~Block() { abort(); }

BlockParts& Block::open() const {
  if (!parts_) {
    throw std::runtime_error("wholebatch: this budget block has ended");
  }
  return *parts_;
}

void Block::set_compiler(run::Compiler* compiler) { open().evaluator.set_compiler(compiler); }

void Block::dispatch(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  BlockParts& parts = open();
  parts.evaluator.release_finished();
  parts.enforcer.run(op.operator_name().name, [&] { parts.recorder.dispatch(op, stack); });
  if (parts.batches) {
    parts.batches->note_call(op, stack);
  }
}

std::vector<at::Tensor> Block::split(std::vector<Batched> members) {
  BlockParts& parts = open();
  std::vector<Batched*> own;
  for (Batched& member : members) {
    member.dim = checked_dim(member, parts.options);
    if (member.tensor.is_meta() && !parts.account.device().is_meta()) {
      parts.account.imagine_device();
    }
    parts.account.use_device(member.tensor.device());
    if (parts.batches && !parts.batches->is_global(member.tensor)) {
      own.push_back(&member);
    } else {
      parts.enforcer.run("split", [&] { parts.recorder.split(member.tensor, member.dim); });
    }
  }
  if (!own.empty()) {
    parts.peers->meetings().announcing(
        [&] { parts.enforcer.run("split", [&] { parts.batches->join(own); }); });
  }
  std::vector<at::Tensor> results;
  for (Batched& member : members) {
    parts.reporter.note_split(member.tensor.size(member.dim));
    results.push_back(std::move(member.tensor));
  }
  return results;
}

void Block::keep(const at::Tensor& tensor) { open().keeper.keep(tensor); }

bool Block::is_pending(const at::Tensor& tensor) const {
  return open().storages.is_pending(tensor);
}

int64_t Block::batch_dim(const at::Tensor& tensor) {
  BlockParts& parts = open();
  return is_pending(tensor) ? parts.trace.batch(parts.storages.read(tensor)).dim : -1;
}

bool Block::awaits_gradient(const at::Tensor& tensor) {
  const BlockParts& parts = open();
  return parts.batches && parts.batches->awaits_gradient(tensor);
}

at::Tensor Block::read(const at::Tensor& tensor, const std::string& cause) {
  BlockParts& parts = open();
  at::Tensor data = tensor;
  parts.enforcer.run(cause, [&] {
    parts.recorder.settle_twins(tensor, cause);
    if (is_pending(tensor)) {
      data = parts.reads.read({{parts.storages.read(tensor)}}, cause)[0];
    }
  });
  return data;
}

void Block::settle(const at::Tensor& tensor, const std::string& cause) {
  BlockParts& parts = open();
  parts.enforcer.run(cause, [&] { parts.recorder.hand_out(tensor, cause); });
}

void Block::expose(const at::Tensor& tensor, const std::string& cause) {
  BlockParts& parts = open();
  parts.enforcer.run(cause, [&] { parts.recorder.expose(tensor, cause); });
}

void Block::prepare_write(const at::Tensor& tensor, const std::string& cause) {
  BlockParts& parts = open();
  parts.enforcer.run(cause, [&] { parts.recorder.prepare_write(tensor, cause); });
}

void Block::prepare_resize(const c10::Storage& storage) {
  BlockParts& parts = open();
  const at::Tensor tensor = handle_to(storage);
  parts.enforcer.run("resize_", [&] { parts.recorder.prepare_resize(tensor); });
}

bool Block::set_runs_at_once(bool is_on) { return open().recorder.set_runs_at_once(is_on); }

void Block::settle_constants() {
  BlockParts& parts = open();
  if (parts.enforcer.refusal()) {
    return;
  }
  std::vector<at::Tensor> tensors;
  for (const Tracked* tracked : find_constants(parts.storages, parts.trace)) {
    const auto is_private = [&](ir::ValueId id) { return !dist::is_shared(parts.trace, id); };
    if (parts.peers &&
        !std::ranges::all_of(tracked->segments, is_private, &record::Segment::value)) {
      continue;  // The other processes may not be forking.
    }
    tensors.push_back(handle_to(tracked->live_storage()));
  }
  try {
    std::ranges::for_each(tensors, [&](const at::Tensor& tensor) { settle(tensor, "fork"); });
  } catch (const BudgetError&) {
    parts.enforcer.forget_refusal();  // A worker that needs one of them will say so.
  }
}

void Block::remember_grad(const at::Tensor& tensor) { open().journal.remember_grad(tensor); }

void Block::remember_data(const at::Tensor& tensor) { open().recorder.remember_data(tensor); }

std::optional<BudgetError> Block::refusal() const { return open().enforcer.refusal(); }

void Block::commit() {
  report_ = transaction::commit(open());
  parts_.reset();
}

void Block::rehearse() { report_ = transaction::rehearse(open()); }

void Block::abort(const std::exception_ptr& cause) noexcept {
  if (const std::unique_ptr<BlockParts> parts = std::move(parts_)) {
    transaction::roll_back(*parts, cause);
  }
}

bool Block::is_partly_applied() const { return parts_ && parts_->evaluator.has_delivered(); }

const Report& Block::report() const { return report_; }

bool has_data(const at::Tensor& tensor) {
  return std::ranges::none_of(storages_of(tensor), is_locked);
}

void empty_cache() { run::release_host_pool(); }

}  // namespace wholebatch
