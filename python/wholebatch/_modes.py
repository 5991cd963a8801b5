"""How PyTorch's calls reach the engine. PyTorch's Python internals are confined to this module.

Operators arrive through a dispatch mode. The few tensor methods that read data or rebind a tensor
without sending an operator arrive through a function mode.
"""

import contextlib
import functools
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, _tensor_str
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import _wrappers
from ._extension import _C
from ._journal import Journal
from ._trees import tensors

Function = Callable[..., Any]


class DispatchMode(TorchDispatchMode):
    #: None where calls pass through: after the block, and in a forked process.
    engine: _C.Engine | None = None
    journal: Journal | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports all of TorchDynamo.

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.engine is None:
            return func(*args, **(kwargs or {}))
        if types and any(kind.__torch_dispatch__ is not _PLAIN for kind in types):  # type: ignore[attr-defined]
            return NotImplemented  # A tensor subclass unwraps itself, and then comes back here.
        return self.engine.dispatch(func, args, kwargs)


_PLAIN = Tensor.__torch_dispatch__


def active_mode() -> DispatchMode | None:
    """The mode of the block that this thread works for. Autograd's threads inherit it."""
    for index in range(torch._C._len_torch_dispatch_stack()):
        mode: object = torch._C._get_dispatch_stack_at(index)
        if isinstance(mode, DispatchMode) and mode.engine is not None:
            return mode
    return None


class Hooks:
    """What the engine calls back."""

    library_folders = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))

    def __init__(self, mode: DispatchMode) -> None:
        self.push_mode = functools.partial(torch._C._push_on_torch_dispatch_stack, mode)
        self.pop_mode = functools.partial(torch._C._pop_torch_dispatch_stack, None)

    def warn(self, message: str) -> None:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_code.co_filename.startswith(self.library_folders):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, stacklevel=level)


class FunctionMode(TorchFunctionMode):
    engine: _C.Engine | None = None

    def __exit__(self, *_: object) -> None:
        # PyTorch lifts the mode off its stack for each call, and Ctrl-C can leave it off.
        if torch.overrides._get_current_function_mode() is self:
            torch._C._pop_torch_function_stack()

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (engine := self.engine) is None:
            return func(*args, **kwargs)
        if func in _RUN_USER_CODE:
            with self:
                return _skipping_modes(func, types, args, kwargs)
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(engine, func, *args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            _wrappers.explain_higher_order(func)
            # Some composites follow raw pointers, such as to the lengths of packed sequences.
            # Those are small integer tensors, and are read before anything else is done.
            if "data is pending" not in str(error) or not _settle_any(engine, func, (args, kwargs)):
                raise
        return func(*args, **kwargs)


def _settle_any(engine: _C.Engine, func: Function, arguments: object) -> bool:
    pending = [tensor for tensor in tensors(arguments) if engine.is_pending(tensor)]
    for tensor in [tensor for tensor in pending if not tensor.is_floating_point()] or pending:
        engine.settle(tensor, getattr(func, "__name__", "a call"))
    return bool(pending)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _skipping_modes(
    func: Any, kinds: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Runs `func` itself without a further visit to the mode, which stays on for what it calls."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, kinds, args, kwargs)
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    unchecked = types.FunctionType(
        func.__code__, func.__globals__ | checks, None, func.__defaults__, func.__closure__
    )
    unchecked.__kwdefaults__ = func.__kwdefaults__
    return unchecked(*args, **kwargs)


#: For methods that copy a tensor, say to the host, and then follow the copy's pointer.
_unrecorded = torch._C._DisableTorchDispatch


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides the body from any open block."""
    with torch._C.DisableTorchFunction(), _unrecorded():
        yield


def _settle_wrapped(engine: _C.Engine, tensor: Tensor, cause: str) -> None:
    """A transform of `torch.func` shows the tensor inside its wrapper, by pointer."""
    if (inner := torch.func.debug_unwrap(tensor)) is not tensor:
        engine.settle(inner, cause)


def _tolist(engine: _C.Engine, func: Function, tensor: Tensor) -> Any:
    _settle_wrapped(engine, tensor, "tolist")
    data = engine.read(tensor, "tolist")
    with _unrecorded():
        return func(data)


def _repr(engine: _C.Engine, func: Function, tensor: Tensor, **kwargs: Any) -> Any:
    _settle_wrapped(engine, tensor, "print")
    if not engine.is_pending(tensor) or tensor.numel() == 0 or kwargs.get("tensor_contents"):
        return func(tensor, **kwargs)
    options = _tensor_str.PRINT_OPTS
    shown, threshold = tensor.detach(), options.threshold
    if tensor.numel() > threshold:
        # Only the edges are printed, so only they are gathered. One more element in between
        # makes the dimension long enough for its ellipsis.
        threshold, edge = 0, options.edgeitems
        for dim, size in enumerate(tensor.shape):
            if size > 2 * edge + 1 and dim != engine.batch_dim(shown):
                ends = (shown.narrow(dim, 0, edge + 1), shown.narrow(dim, size - edge, edge))
                shown = torch.cat(ends, dim)
    data = engine.read(shown, "print")
    prefix = (
        "tensor(" if type(tensor) in (Tensor, torch.nn.Parameter) else f"{type(tensor).__name__}("
    )
    with torch.utils._python_dispatch._disable_current_modes():
        before, options.threshold = options.threshold, threshold
        try:
            contents = _tensor_str._tensor_str(data, len(prefix))
        finally:
            options.threshold = before
    return func(tensor, tensor_contents=contents)


def _settled(engine: _C.Engine, func: Function, tensor: Tensor) -> Any:
    engine.settle(tensor, func.__name__)
    return func(tensor)


def _exposed(engine: _C.Engine, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    engine.expose(tensor, func.__name__)
    with _unrecorded():
        return func(tensor, *args, **kwargs)


def _get_grad(engine: _C.Engine, func: Function, tensor: Tensor) -> Any:
    if engine.awaits_gradient(tensor):
        raise RuntimeError(
            "wholebatch: with batch_across, a tensor that was passed to split gets its gradient "
            "when the block ends. Use it or step its optimizer after the block, or take the "
            "gradient of what split returned."
        )
    return func(tensor)


def _change_grad(engine: _C.Engine, func: Function, tensor: Tensor, *args: Any) -> Any:
    engine.remember_grad(tensor)
    return func(tensor, *args)


def _set_data(engine: _C.Engine, func: Function, tensor: Tensor, data: Tensor) -> Any:
    if is_lazy(tensor):
        engine.keep(tensor)  # Its module counts as built from now on, so there is no way back.
    else:
        engine.remember_data(tensor)
    return func(tensor, data)


def _elementwise_callback(engine: _C.Engine, func: Function, tensor: Tensor, *args: Any) -> Any:
    """`apply_` and its kin write by pointer, so they work on a copy that is then written back."""
    real = [
        engine.read(arg, func.__name__) if isinstance(arg, Tensor) else arg
        for arg in (tensor, *args)
    ]
    with torch.utils._python_dispatch._disable_current_modes():
        result = func(real[0].clone().requires_grad_(tensor.requires_grad), *real[1:])
    return tensor.copy_(result)


_descriptors: Any = Tensor
_HANDLERS: dict[Function, Function] = {
    Tensor.tolist: _tolist,
    Tensor.__repr__: _repr,
    **dict.fromkeys((Tensor.untyped_storage, Tensor.storage, Tensor.is_shared), _settled),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr), _exposed),
    **dict.fromkeys(
        (Tensor.share_memory_, _descriptors.__cuda_array_interface__.__get__), _exposed
    ),
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), _elementwise_callback),
    **dict.fromkeys(
        (_descriptors.grad.__set__, _descriptors.grad.__delete__, Tensor.retain_grad), _change_grad
    ),
    _descriptors.grad.__get__: _get_grad,
    _descriptors.data.__set__: _set_data,
    torch.ops.profiler._record_function_enter_new: _wrappers.enter_region,
}

#: A mode is off while its handler runs. These run hooks, or read data, and need it on.
_RUN_USER_CODE = {
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.__format__,
}


def _is_shared(storage: torch.UntypedStorage) -> bool:
    """PyTorch's binding lets a C++ exception escape, and so aborts on a storage with no data."""
    storage.data_ptr()  # This one raises it.
    return bool(super(torch.UntypedStorage, storage).is_shared())


torch.UntypedStorage.is_shared = _is_shared  # type: ignore[method-assign, assignment]
