#include "aten/internals.h"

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

// PyTorch 2.11 can lock a storage and has no way to unlock it. An explicit instantiation may name
// a private member, which is how the flag is reached there.
bool c10::StorageImpl::* lock_flag();

template <bool c10::StorageImpl::* kFlag>
struct LockFlag {
  friend bool c10::StorageImpl::* lock_flag() { return kFlag; }
};

template struct LockFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

template <class Storage>
void clear_access_error(Storage& storage) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    storage.clear_data_ptr_access_error_msg_();
  } else {
    storage.*lock_flag() = false;
    storage.get_extra_meta().custom_data_ptr_error_msg_.reset();
  }
}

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

c10::Storage storage_without_data(int64_t bytes, at::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), at::DataPtr(nullptr, device),
          c10::GetAllocator(device.type()), /*resizable=*/true};
}

void lock(c10::StorageImpl& storage, const std::string& message) {
  // Despite its name, this leaves the data where it is.
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void unlock(c10::StorageImpl& storage) { clear_access_error(storage); }

void check_unlocked(const c10::StorageImpl& storage) { static_cast<void>(storage.data()); }

void move_data(c10::StorageImpl& from, c10::StorageImpl& to) {
  to.set_data_ptr_noswap(from.set_data_ptr(at::DataPtr(nullptr, from.device())));
}

c10::Storage borrow_data(const c10::Storage& storage) {
  void* data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), at::DataPtr(data, storage.device())};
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

}  // namespace wholebatch
