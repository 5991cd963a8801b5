#pragma once

// PyTorch's dispatcher and autograd engine, below their public interfaces.

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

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

/// The leaf whose `.grad` autograd is accumulating on this thread, if it is doing that.
std::optional<at::Tensor> leaf_being_accumulated();

/// Makes a backward pass that reaches the tensor's `grad_fn` throw `message`.
void forbid_backward(const at::Tensor& tensor, const char* message);

/// Whether the operator is defined by other operators, with no kernel of its own.
bool is_composite(const c10::OperatorHandle& op);
void call_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack);
/// Calls the kernel that serves all devices by other operators. False if there is none.
bool try_explicit_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack);
/// Whether the operator has a kernel that was written for this device.
bool has_kernel(const c10::OperatorHandle& op, at::DeviceType device);

/// Calls an operator from below autograd. If autograd has not counted its writes already, those of
/// the operators that it calls are counted, as they are without a block.
void call_counting_writes(const c10::OperatorHandle& op, torch::jit::Stack& stack);

/// Whether this thread's operators pass over Python's dispatch modes, as they do in a KernelScope.
bool are_modes_bypassed();

/// The device of this type that the thread has selected.
at::Device current_device(at::DeviceType type);
/// The major release of the CUDA that PyTorch was built with.
int64_t cuda_release();

}  // namespace wholebatch
