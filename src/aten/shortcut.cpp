#include "aten/shortcut.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "aten/internals.h"

namespace wholebatch {
namespace {

using Modes = c10::impl::TorchDispatchModeTLS;
using Functions = at::impl::PythonTorchFunctionTLS;

constexpr c10::DispatchKey kPython = c10::DispatchKey::Python;
constexpr c10::DispatchKeySet kAbovePython =
    c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
    (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kPython) | c10::DispatchKeySet(kPython));

bool is_subclass(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().key_set().has(kPython);
}

bool has_subclass(const c10::IValue& value) {
  return value.isList() ? std::ranges::any_of(value.toListRef(), is_subclass) : is_subclass(value);
}

class Offer final : public c10::OperatorKernel {
 public:
  Offer(const c10::OperatorHandle& op, Shortcut shortcut)
      : shortcut_(shortcut), displaced_(op.getComputedKernelForDispatchKey(kPython)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const bool is_simple = Modes::stack_len() == 1 &&
                           Modes::any_modes_set(/*skip_infra_modes=*/true) &&
                           stack->size() == op.schema().arguments().size() &&
                           std::ranges::none_of(*stack, has_subclass);
    if (!is_simple || !is_taken(op, *stack)) {
      displaced_.callBoxed(op, keys, stack);
    }
  }

 private:
  bool is_taken(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
    const c10::impl::ExcludeDispatchKeyGuard below_autograd(kAbovePython);
    const auto mode = Modes::pop_stack();
    const auto functions = Functions::get_disabled_state();
    Functions::set_disabled_state(at::impl::ALL_DISABLED);
    const auto restore = c10::make_scope_exit([&] {
      Functions::set_disabled_state(functions);
      Modes::push_non_infra_mode_onto_stack(mode);
    });
    return shortcut_(mode->ptr(&mode->pyinterpreter()), op, stack);
  }

  Shortcut shortcut_;
  c10::SafeKernelFunction displaced_;
};

}  // namespace

void install_shortcut(Shortcut shortcut) {
  // Never destroyed: a kernel may not be removed while another thread could be calling it.
  static auto& kernels = *new std::vector<c10::RegistrationHandleRAII>;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const bool is_built_in =
        name.name.starts_with("aten::") || name.name.starts_with("wholebatch::");
    const auto op = is_built_in ? dispatcher.findSchema(name) : std::nullopt;
    // Composites seldom get this far.
    if (op && !is_composite(*op) && !op->hasKernelForDispatchKey(kPython)) {
      auto kernel = c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::make_unique<Offer>(*op, shortcut)));
      kernels.push_back(dispatcher.registerImpl(name, kPython, std::move(kernel), std::nullopt,
                                                nullptr, "registered by wholebatch"));
    }
  }
}

}  // namespace wholebatch
