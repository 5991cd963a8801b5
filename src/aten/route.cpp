// Note [The Fake key]
// Without Python there are no dispatch modes. `DispatchKey::Fake` lies where they do, below
// autograd and above BackendSelect, and a thread can switch it on for all its calls. PyTorch's own
// fake tensors have the key's fallback. So each operator gets a kernel of its own, which hands
// their calls on to the kernel that it displaced.

#include "aten/route.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#if __has_include(<c10/core/impl/FakeTensorModeTLS.h>)
#include <c10/core/impl/FakeTensorModeTLS.h>
#endif

#include <mutex>
#include <unordered_map>

#include "aten/kernel.h"

namespace wholebatch {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::Fake;
constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kKey);
constexpr c10::DispatchKeySet kAbove =
    c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^ (kBelow | c10::DispatchKeySet(kKey));

/// The slot that travels with the thread-local state to autograd's threads.
c10::DebugInfoKind slot() { return c10::DebugInfoKind::PRODUCER_INFO; }

/// The key can also be on by accident: a guard such as InferenceMode that outlives a scope's end
/// restores the keys as it found them.
bool is_for_fake_tensors(const Stack& stack) {
#if __has_include(<c10/core/impl/FakeTensorModeTLS.h>)
  if (c10::impl::FakeTensorModeTLS::get_state()) {
    return true;
  }
#endif
  return std::ranges::any_of(tensor_positions(stack), [&](Position position) {
    return tensor_at(stack, position).key_set().has(kKey);
  });
}

class Interceptor final : public c10::OperatorKernel {
 public:
  explicit Interceptor(const c10::OperatorHandle& op) {
    if (op.hasComputedKernelForDispatchKey(kKey)) {
      displaced_ = op.getComputedKernelForDispatchKey(kKey);
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    if (Receiver* receiver = current_receiver()) {
      // TorchScript's interpreter has other values under the arguments.
      Stack call = torch::jit::pop(*stack, op.schema().arguments().size());
      const c10::impl::ExcludeDispatchKeyGuard below_autograd(kAbove);
      const Routing routing(false);
      receiver->receive(op, call);
      std::ranges::move(call, std::back_inserter(*stack));
    } else if (displaced_ && is_for_fake_tensors(*stack)) {
      displaced_->callBoxed(op, keys, stack);
    } else {
      op.redispatchBoxed(keys & kBelow, stack);
    }
  }

 private:
  std::optional<c10::SafeKernelFunction> displaced_;
};

/// Learns of each operator as it is defined, since a program can load libraries at any time.
class Registry final : public c10::OpRegistrationListener {
 public:
  /// Never destroyed: a kernel may not be removed while another thread could be calling it.
  static Registry& get() {
    static Registry& registry = []() -> Registry& {
      auto made = std::make_unique<Registry>();
      Registry& listener = *made;
      listener.listening_ = c10::Dispatcher::singleton().addRegistrationListener(std::move(made));
      return listener;
    }();
    return registry;
  }

  /// The dispatcher is locked while it calls its listeners, so they cannot do this themselves.
  void intercept_new_operators() {
    const std::scoped_lock lock(registering_);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : take_new()) {
      if (const auto op = dispatcher.findSchema(name); op && !kernels_.contains(name)) {
        auto kernel = c10::KernelFunction::makeFromBoxedKernel(
            c10::BoxedKernel::makeFromFunctor(std::make_unique<Interceptor>(*op)));
        kernels_.emplace(name, dispatcher.registerImpl(name, kKey, std::move(kernel), std::nullopt,
                                                       nullptr, "registered by wholebatch"));
      }
    }
  }

  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::scoped_lock lock(noting_);
    new_.push_back(op.operator_name());
  }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}

 private:
  std::vector<c10::OperatorName> take_new() {
    const std::scoped_lock lock(noting_);
    return std::exchange(new_, {});
  }

  std::optional<c10::RegistrationHandleRAII> listening_;
  std::mutex noting_;
  std::vector<c10::OperatorName> new_;
  std::mutex registering_;
  std::unordered_map<c10::OperatorName, c10::RegistrationHandleRAII> kernels_;
};

}  // namespace

Receiver* current_receiver() {
  auto* receiver = dynamic_cast<Receiver*>(c10::ThreadLocalDebugInfo::get(slot()));
  return receiver != nullptr && receiver->is_connected() ? receiver : nullptr;
}

Routing::Routing(bool is_on) : was_on_(c10::impl::tls_is_dispatch_key_included(kKey)) {
  c10::impl::tls_set_dispatch_key_included(kKey, is_on);
}

Routing::~Routing() { c10::impl::tls_set_dispatch_key_included(kKey, was_on_); }

Route::Route(std::shared_ptr<Receiver> receiver) : receiver_(std::move(receiver)) {
  Registry::get().intercept_new_operators();
  slot_.emplace(slot(), receiver_);
  routing_.emplace(true);
  receiver_->is_connected_ = true;
}

Route::~Route() {
  receiver_->is_connected_ = false;
  if (std::this_thread::get_id() != thread_) {
    // The guards restore the state of the thread that made them, so this one's is put back after.
    const c10::DebugInfoGuard own_slot(slot(), receiver_);
    const Routing own_routing(false);
    routing_.reset();
    slot_.reset();
  }
}

}  // namespace wholebatch
