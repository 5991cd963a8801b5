#pragma once

// The parts of PyTorch that carry no promise of stability. They are used here and nowhere else.

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>
#include <string>

namespace wholebatch {

/// While it lives, ATen calls go straight to kernels: no autograd, autocast, modes or transforms.
class KernelScope {
 public:
  KernelScope();
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutogradState autograd_;
  at::impl::TorchFunctionDisabledState functions_;
};

/// A storage that has a size and a device but no data.
c10::Storage storage_without_data(int64_t bytes, at::Device device);

/// Makes every access to a storage's data pointer throw `message`, until it is unlocked.
void lock(c10::StorageImpl& storage, const std::string& message);
void unlock(c10::StorageImpl& storage);
/// Throws the storage's message if it is locked.
void check_unlocked(const c10::StorageImpl& storage);

/// Moves the memory of `from` into `to`, where every alias of `to` then sees it.
void move_data(c10::StorageImpl& from, c10::StorageImpl& to);

/// A second storage over the same memory, which works while the first is locked. It owns nothing.
c10::Storage borrow_data(const c10::Storage& storage);

/// The leaf whose `.grad` autograd is accumulating on this thread, if it is doing that.
std::optional<at::Tensor> leaf_being_accumulated();

/// Makes a backward pass that reaches the tensor's `grad_fn` throw `message`.
void forbid_backward(const at::Tensor& tensor, const char* message);

/// Whether the operator is defined by other operators, with no kernel of its own.
bool is_composite(const c10::OperatorHandle& op);
void call_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace wholebatch
