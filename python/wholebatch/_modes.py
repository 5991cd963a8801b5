"""How PyTorch's calls reach the engine. Most use of PyTorch's Python internals is in this module.

Operators arrive through a dispatch mode. The few functions that read data or rebind a tensor
without sending an operator arrive through a function mode, which prepares their operands first.
"""

import contextlib
import functools
import itertools
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, _tensor_str
from torch._functorch.autograd_function import custom_function_call
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from ._extension import _C
from ._journal import Journal
from ._parallel import Wrappers
from ._trees import map_tensors, tensors

Function = Callable[..., Any]


class DispatchMode(TorchDispatchMode):
    #: None where calls pass through: after the block, and in a forked process.
    engine: _C.Engine | None = None
    journal: Journal | None = None
    wrappers: Wrappers | None = None
    has_peers = False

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
        # DTensor finds its results' shapes by running operators on fake tensors.
        if self.engine is None or _fake_mode() is not None:
            return func(*args, **(kwargs or {}))
        if types and any(kind.__torch_dispatch__ is not _PLAIN for kind in types):  # type: ignore[attr-defined]
            return NotImplemented  # A tensor subclass unwraps itself, and then comes back here.
        return self.engine.dispatch(func, args, kwargs)


_C.install_shortcut(DispatchMode)  # See Note [Shortcut].
_PLAIN = Tensor.__torch_dispatch__
_fake_mode = functools.partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)


def active_mode() -> DispatchMode | None:
    """The mode of the block that this thread works for. Autograd's threads inherit it."""
    for index in range(torch._C._len_torch_dispatch_stack()):
        mode: object = torch._C._get_dispatch_stack_at(index)
        if isinstance(mode, DispatchMode) and mode.engine is not None:
            return mode
    return None


#: They run models and hold none, except for transformers in its folder `models`.
_FRAMEWORKS = (
    "accelerate|deepspeed|einops|keras|lightning|lightning_fabric|lightning_utilities|"
    "pytorch_lightning|transformers(?!/models/)|trl"
)
_LIBRARY_FILE = re.compile(
    "|".join(
        (
            *(re.escape(os.path.dirname(path) + os.sep) for path in (torch.__file__, __file__)),
            re.escape(os.path.dirname(os.__file__) + os.sep) + "(?!.*-packages/)",
            "<frozen ",
            f".*-packages/(?:{_FRAMEWORKS})/",
        )
    )
)


class Hooks:
    """What the engine calls back."""

    #: Whether a file's lines are neither the user's nor the model's.
    is_library = staticmethod(functools.lru_cache(1024)(_LIBRARY_FILE.match))
    backward_code = torch.autograd.graph._engine_run_backward.__code__

    def __init__(self, mode: DispatchMode) -> None:
        self.push_mode = functools.partial(torch._C._push_on_torch_dispatch_stack, mode)
        self.pop_mode = functools.partial(torch._C._pop_torch_dispatch_stack, None)

    @classmethod
    def warn(cls, message: str) -> None:
        frame, level = sys._getframe(), 1
        while frame.f_back and cls.is_library(frame.f_code.co_filename):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, stacklevel=level)


class FunctionMode(TorchFunctionMode):
    engine: _C.Engine | None = None
    wrappers: Wrappers | None = None

    def __init__(self, draws_as_torch: bool) -> None:
        self._draws_as_torch = draws_as_torch
        self._followed: set[Function] = set()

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
        if func in _ordinary:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if (engine := self.engine) is None:
            return func(*args, **kwargs)
        if func in _RUN_USER_CODE:
            with self, self._around(func):
                return _skipping_modes(func, types, args, kwargs)
        if isinstance(func, HigherOrderOperator) and func is not custom_function_call:
            from . import _higher_order  # Few steps need what it imports.

            return _higher_order.run(engine, self, func, args, kwargs)
        if func in _RECURRENT and _can_pad(engine, args, self._draws_as_torch) and not kwargs:
            return _packed_recurrent(engine, func, *args)
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(engine, func, *args, **kwargs)
        if _is_foreign(func) and func not in self._followed:
            return self._call_foreign(engine, func, types, args, kwargs)
        if len(_ordinary) < _MOST_ORDINARY and _is_pytorchs(func):
            _ordinary.add(func)
        return func(*args, **kwargs)

    def _around(self, func: Function) -> contextlib.AbstractContextManager[None]:
        is_backward = func is torch.autograd.backward or func is torch.autograd.grad
        if is_backward and self.wrappers is not None and torch._C._current_graph_task_id() == -1:
            return self.wrappers.backward()
        return contextlib.nullcontext()

    def _call_foreign(
        self,
        engine: _C.Engine,
        func: Function,
        kinds: Sequence[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Code from outside PyTorch may read any data. It is followed, or else given real data."""
        can_follow = (
            hasattr(torch.overrides, "redispatch_function")
            # That would also skip the handlers of other modes, and of tensor subclasses. The mode
            # of a default device has none for foreign code.
            and all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())
            and all(kind is Tensor for kind in kinds)
        )
        composites = list(filter(_is_composite, _overloads_of(func)))
        if composites and not (can_follow and all(map(_is_written_in_python, composites))):
            return _call_at_once(engine, func, composites, args, kwargs)
        if not can_follow:
            return func(*args, **kwargs)
        try:
            self._followed.add(func)  # Its kernel for autograd calls it again.
            with self:
                return _skipping_modes(func, kinds, args, kwargs)
        finally:
            self._followed.discard(func)


Modes = tuple[DispatchMode, FunctionMode]


def push(modes: Modes) -> None:
    """Puts a block's modes on this thread's stacks, where `sweep` finds them once it has ended.

    Entering the dispatch mode would also set flags of the whole process, which blocks that overlap
    in two threads could not restore.
    """
    torch._C._push_on_torch_dispatch_stack(modes[0])
    torch._C._push_on_torch_function_stack(modes[1])


def sweep() -> None:
    """Takes the modes of ended blocks off this thread's stacks, wherever they lie."""
    if not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()):
        return
    _sweep(
        torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
        functools.partial(torch._C._pop_torch_dispatch_stack, None),
        torch._C._push_on_torch_dispatch_stack,
    )
    _sweep(
        _get_current_function_mode_stack(),
        torch._C._pop_torch_function_stack,
        torch._C._push_on_torch_function_stack,
    )


def _sweep(stack: Sequence[object], pop: Callable[[], object], put: Callable[[Any], None]) -> None:
    def is_live(mode: object) -> bool:
        return not isinstance(mode, DispatchMode | FunctionMode) or mode.engine is not None

    lifted = [pop() for _ in itertools.dropwhile(is_live, stack)]
    for mode in filter(is_live, reversed(lifted)):
        put(mode)


#: Functions of PyTorch that have been found to need no handler.
_ordinary: set[Function] = set()
_MOST_ORDINARY = 4096


def _is_pytorchs(func: Function) -> bool:
    kinds = types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType
    return isinstance(func, (*kinds, types.FunctionType)) and not _is_foreign(func)


def _is_foreign(func: Function) -> bool:
    """Whether it is an operator or an overridable function that PyTorch does not define."""
    if isinstance(func, types.FunctionType):
        return not f"{func.__module__}.".startswith("torch.")
    if isinstance(func, OpOverloadPacket):
        return not func._qualified_op_name.startswith(_OWN_OPERATORS)
    return isinstance(func, OpOverload) and not func._name.startswith(_OWN_OPERATORS)


_OWN_OPERATORS = ("aten::", "prim::", "profiler::", "wholebatch::")


def _overloads_of(func: object) -> list[OpOverload]:
    if isinstance(func, OpOverloadPacket):
        return [getattr(func, name) for name in func.overloads()]
    return [func] if isinstance(func, OpOverload) else []


def _is_composite(op: OpOverload) -> bool:
    """Whether its kernel runs above autograd, so that the engine sees only what that calls."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has(_Key.CompositeImplicitAutograd)
        and not (has(_Key.CPU) or has(_Key.CompositeExplicitAutograd))
    )


_Key = torch._C.DispatchKey


def _is_written_in_python(op: OpOverload) -> bool:
    path = op.name().replace("::", "/")
    return any(f"{path}/{key}" in torch.library._impls for key in ("CompositeImplicitAutograd", ""))


def _call_at_once(
    engine: _C.Engine,
    func: Function,
    overloads: Sequence[OpOverload],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Its operands get their data, and so does each tensor that it makes."""
    name = overloads[0].name()
    for tensor in tensors((args, kwargs)):
        engine.settle(tensor, name)
    for op in overloads:
        for index, argument in enumerate(op._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in tensors((args[index : index + 1], kwargs.get(argument.name))):
                    engine.prepare_write(tensor, name)
    outer = engine.set_runs_at_once(True)
    try:
        return func(*args, **kwargs)
    finally:
        engine.set_runs_at_once(outer)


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


def _reading_sizes(engine: _C.Engine, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """These take sizes from an integer tensor after their first operand, by pointer."""

    def read(arg: object) -> object:
        is_sizes = isinstance(arg, Tensor) and not (arg.is_floating_point() or arg.is_complex())
        return _values_of(engine, func, arg) if is_sizes else arg

    named = {key: arg if key in _FIRST_OPERANDS else read(arg) for key, arg in kwargs.items()}
    return func(*args[:1], *map(read, args[1:]), **named)


_FIRST_OPERANDS = ("self", "input", "data")


def _recurrent(engine: _C.Engine, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """cuDNN compares the addresses of weights that share a storage. A copy shares none."""

    def apart(arg: Any) -> Any:
        is_weights = isinstance(arg, list | tuple) and arg and isinstance(arg[0], Tensor)
        if is_weights and arg[0].is_cuda and arg[0].dim() == 2 and not _has_data(arg[0]):
            return [arg[0].clone(), *arg[1:]]
        return arg

    named = {key: apart(arg) for key, arg in kwargs.items()}
    return _reading_sizes(engine, func, *map(apart, args), **named)


_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


def _can_pad(engine: _C.Engine, args: tuple[Any, ...], draws_as_torch: bool) -> bool:
    """Whether a recurrent function has packed sequences, and may run on them padded."""
    if len(args) != 9 or not isinstance(args[3], list | tuple):
        return False
    # Dropout would draw other numbers for another shape, which only counter-based draws may.
    data, dropout, trains = args[0], args[6], args[7]
    return not (dropout and trains) or (not draws_as_torch and engine.batch_dim(data) >= 0)


def _packed_recurrent(
    engine: _C.Engine, func: Function, data: Tensor, sizes: Tensor, states: Any, *rest: Any
) -> Any:
    sizes = _values_of(engine, func, sizes)
    states = [states] if isinstance(states, Tensor) else states
    return tuple(torch.ops.wholebatch.packed_rnn(func.__name__, data, sizes, states, *rest))


def _standing_in(name: str) -> Function:
    """Has one of the engine's operators run in place of a function that packs or pads."""

    def handle(engine: _C.Engine, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < 2:
            return _reading_sizes(engine, func, *args, **kwargs)
        sizes = _values_of(engine, func, args[1])
        return getattr(torch.ops.wholebatch, name)(args[0], sizes, *args[2:])

    return handle


def _values_of(engine: _C.Engine, func: Function, tree: Any) -> Any:
    """The tree with real tensors in place of pending ones, for reading only."""
    if not any(map(engine.is_pending, tensors(tree))):
        return tree
    return map_tensors(lambda tensor: engine.read(tensor, func.__name__), tree)


def _listed_values(engine: _C.Engine, func: Function, arg: Any) -> Any:
    return _values_of(engine, func, arg) if isinstance(arg, list | tuple) else arg


def _constructing(engine: _C.Engine, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch makes a list into a tensor with modes off, as in `torch.tensor([loss, penalty])`."""
    read = functools.partial(_listed_values, engine, func)
    return func(*map(read, args), **{key: read(arg) for key, arg in kwargs.items()})


def _index_of(engine: _C.Engine, func: Function, index: Any) -> Any:
    """The same for a list in an index, as in `x[:, [first, last]]`."""
    if isinstance(index, tuple):
        return tuple(_listed_values(engine, func, item) for item in index)
    return _listed_values(engine, func, index)


def _get_item(engine: _C.Engine, func: Function, tensor: Tensor, index: Any) -> Any:
    return func(tensor, _index_of(engine, func, index))


def _set_item(engine: _C.Engine, func: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    # PyTorch compares the address of a 0-d value with the target's. A copy cannot overlap the
    # target, and one with a dimension is not looked at.
    is_scalar = isinstance(value, Tensor) and value.dim() == 0 and value.dtype == tensor.dtype
    if is_scalar and not all(map(_has_data, (tensor, value))):
        value = value.unsqueeze(0).clone()
    return func(tensor, _index_of(engine, func, index), value)


def _has_data(tensor: Tensor) -> bool:
    return _C.has_data(torch.func.debug_unwrap(tensor))


def _tensordot(
    engine: _C.Engine, func: Function, a: Tensor, b: Tensor, dims: Any = 2, **kwargs: Any
) -> Any:
    return func(a, b, _values_of(engine, func, dims), **kwargs)


def _sum(engine: _C.Engine, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`create_block_mask` sums the tiles of a mask. In two steps, a long row of it can be cut."""
    if tensor.dtype == torch.bool and tensor.dim() == 6 and kwargs == {"dim": [-2, -1]}:
        return func(func(tensor, -1), -1)
    return func(tensor, *args, **kwargs)


def _as_number(engine: _C.Engine, func: Function, tensor: Tensor) -> Any:
    """Constructors that no mode sees, as in `torch.Tensor([loss])`, call this with modes off."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.Python):
        with torch._C._PreserveDispatchKeyGuard():
            for key in (_Key.Python, _Key.PythonTLSSnapshot):
                torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
            return func(tensor)
    return func(tensor)


def _spellings(*names: str) -> Iterator[Function]:
    """Each function, method and operator of PyTorch that has one of these names."""
    for name, owner in itertools.product(names, (torch, torch._VF, Tensor, torch.ops.aten)):
        if callable(func := getattr(owner, name, None)):
            yield from (func, *_overloads_of(func))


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
    **dict.fromkeys(_spellings("const_data_ptr"), _exposed),
    **dict.fromkeys(_spellings("tensor_split", "_pad_packed_sequence"), _reading_sizes),
    **dict.fromkeys(_spellings("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    **dict.fromkeys(
        _spellings("tensor", "as_tensor", "asarray", "new_tensor", "new"), _constructing
    ),
    **dict.fromkeys((torch.sparse_coo_tensor, torch.sparse_csr_tensor), _constructing),
    torch._pack_padded_sequence: _standing_in("pack_padded"),
    torch._pad_packed_sequence: _standing_in("pad_packed"),
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
    **dict.fromkeys((Tensor.__float__, Tensor.__int__, Tensor.__index__), _as_number),
    **dict.fromkeys((Tensor.__bool__, Tensor.__complex__), _as_number),
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), _elementwise_callback),
    **dict.fromkeys(
        (_descriptors.grad.__set__, _descriptors.grad.__delete__, Tensor.retain_grad), _change_grad
    ),
    torch.tensordot: _tensordot,
    Tensor.sum: _sum,
    _descriptors.grad.__get__: _get_grad,
    _descriptors.data.__set__: _set_data,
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
