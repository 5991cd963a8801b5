#include "aten/internals.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

namespace wholebatch {
namespace {

c10::DispatchKeySet keys_above_kernels() {
  using Key = c10::DispatchKey;
  return c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
         c10::default_excluded_set |
         c10::DispatchKeySet({Key::Python, Key::PythonTLSSnapshot, Key::PythonDispatcher});
}

class Refusal final : public torch::autograd::FunctionPreHook {
 public:
  explicit Refusal(const char* message) : message_(message) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list&) override {
    throw std::runtime_error(message_);
  }

 private:
  const char* message_;
};

}  // namespace

KernelScope::KernelScope()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect), keys_above_kernels()),
      autograd_(c10::AutogradState::get_tls_state()),
      functions_(at::impl::PythonTorchFunctionTLS::get_disabled_state()) {
  c10::AutogradState::set_tls_state(c10::AutogradState(
      /*grad_mode=*/false, /*inference_mode=*/false, /*fw_grad_mode=*/false,
      /*multithreading_enabled=*/true));
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
}

KernelScope::~KernelScope() {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(functions_);
  c10::AutogradState::set_tls_state(autograd_);
}

std::optional<at::Tensor> leaf_being_accumulated() {
  const auto node = torch::autograd::get_current_node();
  if (const auto* accumulate = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get())) {
    return accumulate->variable;
  }
  return std::nullopt;
}

void forbid_backward(const at::Tensor& tensor, const char* message) {
  // Asking the tensor for its grad_fn would rebuild that of a view, which can throw.
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta != nullptr && meta->grad_fn_) {
    meta->grad_fn_->add_pre_hook(std::make_unique<Refusal>(message));
  }
}

bool is_composite(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  return op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(Key::CPU) &&
         !op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd);
}

void call_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
}

bool try_explicit_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  using Key = c10::DispatchKey;
  for (const Key key :
       {Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional}) {
    if (op.hasKernelForDispatchKey(key)) {
      op.callBoxedForDispatchKey(key, stack);
      return true;
    }
  }
  return false;
}

bool has_kernel(const c10::OperatorHandle& op, at::DeviceType device) {
  return op.hasKernelForDispatchKey(c10::computeDispatchKey(std::nullopt, std::nullopt, device));
}

void call_counting_writes(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::ADInplaceOrView;
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const bool has_counted = op.hasKernelForDispatchKey(kKey);
  const c10::impl::ForceDispatchKeyGuard guard(
      keys.included_, has_counted ? keys.excluded_ : keys.excluded_.remove(kKey));
  op.callBoxed(stack);
}

bool are_modes_bypassed() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python);
}

at::Device current_device(at::DeviceType type) {
  return c10::impl::VirtualGuardImpl(type).getDevice();
}

int64_t cuda_release() { return at::detail::getCUDAHooks().versionCUDART() / 1000; }

}  // namespace wholebatch
