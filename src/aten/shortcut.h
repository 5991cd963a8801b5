#pragma once

// Note [Shortcut]
// A Python dispatch mode has each call converted to Python objects and back, which takes longer
// than recording it. So operators get a kernel at `DispatchKey::Python` that offers the call to a
// C++ function first, in the very state in which the mode would get it. That function sees only the
// calls for which this state is simple: those on plain tensors, under a single mode. The others go
// on to PyTorch's own fallback.

#include <ATen/core/dispatch/Dispatcher.h>

namespace wholebatch {

/// `mode` is the Python object. If it returns false, it must leave the stack as it is.
using Shortcut = bool (*)(void* mode, const c10::OperatorHandle& op, torch::jit::Stack& stack);

/// For good, and for ATen's operators and the engine's own. Call it once, as the library is loaded.
void install_shortcut(Shortcut shortcut);

}  // namespace wholebatch
