#include "wholebatch/scope.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>

#include <mutex>

#include "aten/route.h"
#include "wholebatch/block.h"

namespace wholebatch {
namespace {

/// An optimizer's step counts, and which tensors hold its state. The block restores their values.
class SavedOptimizer {
 public:
  explicit SavedOptimizer(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {
    for (const auto& [parameter, state] : optimizer.state()) {
      state_.emplace(parameter, state->clone());
    }
  }

  void restore() { optimizer_->state().swap(state_); }

 private:
  torch::optim::Optimizer* optimizer_;
  std::remove_reference_t<decltype(optimizer_->state())> state_;
};

/// An open block, and its front end for C++.
class Session final : public Receiver, private Frontend {
 public:
  Session(const Options& options, std::source_location where)
      : where_(c10::str(where.file_name(), ":", where.line())),
        is_rehearsal_(options.rehearsal),
        block_(options, *this) {}

  static Session* current() { return static_cast<Session*>(current_receiver()); }

  /// Calls `use` with the block, for this thread alone: autograd has one for each device.
  template <class Use>
  auto with_block(const Use& use) {
    const std::scoped_lock lock(mutex_);
    const Routing routing(false);
    return use(block_);
  }

  void receive(const c10::OperatorHandle& op, torch::jit::Stack& stack) override {
    const std::scoped_lock lock(mutex_);
    block_.dispatch(op, stack);
    // A large one would wait, but it is about to be filled through its pointer, as by
    // torch::tensor.
    if (!is_intercepting_ && op.operator_name().name == "aten::empty") {
      block_.settle(stack[0].toTensor(), "aten::empty");
    }
  }

  void save(torch::optim::Optimizer& optimizer) { optimizers_.emplace_back(optimizer); }

  Report finish() {
    return with_block([&](Block& block) {
      try {
        is_rehearsal_ ? block.rehearse() : block.commit();
      } catch (...) {
        abort(std::current_exception());
        throw;
      }
      return block.report();
    });
  }

  /// Ends the block unless it has ended well. Other processes are told the cause.
  void abort(const std::exception_ptr& cause = nullptr) noexcept {
    with_block([&](Block& block) {
      for (; block.is_open() && !optimizers_.empty(); optimizers_.pop_back()) {
        optimizers_.back().restore();
      }
      block.abort(cause);
    });
  }

 private:
  void intercept(const std::function<void()>& body) override {
    const bool outer = std::exchange(is_intercepting_, true);
    const auto restore = c10::make_scope_exit([&] { is_intercepting_ = outer; });
    const Routing routing(true);
    body();
  }

  void run_unlocked(const std::function<void()>& body) override { body(); }
  void poll() override {}
  void poll_now() override {}
  void rethrow_interrupt() override {}
  std::string where() override { return where_; }
  void warn(const std::string& message) override { TORCH_WARN(message); }
  bool sees_pointers() const override { return false; }

  std::string where_;
  bool is_rehearsal_;
  bool is_intercepting_ = false;
  std::recursive_mutex mutex_;
  std::vector<SavedOptimizer> optimizers_;
  Block block_;
};

/// Calls `use(block, tensor)` for each defined tensor, if a scope is open.
template <class Use>
void for_each_in_scope(at::TensorList tensors, const Use& use) {
  if (Session* session = Session::current()) {
    session->with_block([&](Block& block) {
      for (const at::Tensor& tensor : tensors) {
        if (tensor.defined()) {
          use(block, tensor);
        }
      }
    });
  }
}

bool has_dims(const at::Tensor& tensor) { return tensor.defined() && tensor.dim() > 0; }

/// Those of the tensors that have dimensions.
std::vector<Batched> batch_of(const std::vector<at::Tensor>& tensors, int64_t dim) {
  std::vector<Batched> members;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (!has_dims(tensor)) {
      continue;
    }
    if (dim < -tensor.dim() || dim >= tensor.dim()) {
      throw std::invalid_argument(c10::str("wholebatch: cannot split a tensor of the shape ",
                                           tensor.sizes(), " along dimension ", dim, "."));
    }
    if (!members.empty() && members[0].tensor.size(dim) != tensor.size(dim)) {
      throw std::invalid_argument(c10::str(
          "wholebatch: the tensors of one split must have the same number of rows, but have ",
          members[0].tensor.size(dim), " and ", tensor.size(dim),
          ". Split each batch in a call of its own."));
    }
    members.push_back({tensor, dim, c10::str("tensor ", i)});
  }
  return members;
}

void keep_all(at::TensorList tensors) {
  for_each_in_scope(tensors, [](Block& block, const at::Tensor& tensor) { block.keep(tensor); });
}

Options with_memory(Options options, Amount memory) {
  options.memory = memory;
  return options;
}

}  // namespace

struct Scope::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    route.reset();
    if (session) {
      session->abort();
    }
  }

  int exceptions = std::uncaught_exceptions();
  /// Both are empty if the scope is not enabled.
  std::shared_ptr<Session> session;
  std::optional<Route> route;
};

Scope::Scope(const Options& options, std::source_location where)
    : state_(std::make_unique<State>()) {
  options.check();
  if (!options.enabled) {
    return;
  }
  if (Session::current() != nullptr) {
    throw std::runtime_error(
        "wholebatch: scopes cannot be nested, and one is already open. Remove the inner one: the "
        "outer scope covers its work.");
  }
  state_->session = std::make_shared<Session>(options, where);
  state_->route.emplace(state_->session);
}

Scope::Scope(int64_t bytes, Options options, std::source_location where)
    : Scope(with_memory(std::move(options), Amount::of_bytes(bytes)), where) {}

Scope::Scope(std::string_view memory, Options options, std::source_location where)
    : Scope(with_memory(std::move(options), Amount::parse(memory)), where) {}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): it throws only if nothing else is unwinding
Scope::~Scope() noexcept(false) {
  if (state_ && std::uncaught_exceptions() == state_->exceptions) {
    finish();
  }
}

Report Scope::finish() {
  if (!state_) {
    throw std::runtime_error("wholebatch: this scope has already ended. Open one for each step.");
  }
  const std::unique_ptr<State> state = std::move(state_);
  return state->session ? state->session->finish() : Report();
}

at::Tensor split(at::Tensor tensor, int64_t dim) {
  return wholebatch::split(std::vector{std::move(tensor)}, dim)[0];
}

std::vector<at::Tensor> split(std::vector<at::Tensor> tensors, int64_t dim) {
  if (Session* session = Session::current()) {
    const std::vector<at::Tensor> marked =
        session->with_block([&](Block& block) { return block.split(batch_of(tensors, dim)); });
    for (auto next = marked.begin(); at::Tensor& tensor : tensors) {
      tensor = has_dims(tensor) ? *next++ : tensor;
    }
  }
  return tensors;
}

at::Tensor keep(at::Tensor tensor) {
  keep_all(tensor);
  return tensor;
}

std::vector<at::Tensor> keep(std::vector<at::Tensor> tensors) {
  keep_all(tensors);
  return tensors;
}

at::Tensor read(const at::Tensor& tensor) {
  at::Tensor values = tensor;
  for_each_in_scope(tensor, [&](Block& block, const at::Tensor& given) {
    values = block.read(given, "wholebatch::read");
    // What is done to a part of the batch would be recorded in turn, as printing's conversions are.
    values = values.is_same(given) ? given.detach().clone() : values;
  });
  return values;
}

at::Tensor expose(at::Tensor tensor) {
  for_each_in_scope(tensor, [](Block& block, const at::Tensor& given) {
    block.expose(given, "wholebatch::expose");
  });
  return tensor;
}

void protect(at::TensorList tensors) {
  for_each_in_scope(tensors, [](Block& block, const at::Tensor& tensor) {
    block.remember_grad(tensor);
    block.remember_data(tensor);
  });
}

void protect(torch::optim::Optimizer& optimizer) {
  if (Session* session = Session::current()) {
    session->save(optimizer);
    for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      protect(group.params());
    }
  }
}

}  // namespace wholebatch
