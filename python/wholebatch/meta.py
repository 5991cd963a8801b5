"""Gradient-based meta-learning in learn2learn's idiom.

It behaves the same inside and outside a `budget` block.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import _rnn
from ._parallel import learners

__all__ = ["MAML"]

_ModuleT = TypeVar("_ModuleT", bound=nn.Module)

# The tables of parameters, buffers, children and hooks that every module owns.
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


class MAML(nn.Module):
    """Wraps a model so that it can be cloned, adapted to a task, and differentiated through that.

    Attributes that the wrapper lacks are looked up on the model, which is `self.module`.

    Args:
        model: The model whose initial weights are to be learned.
        lr: The inner learning rate: a number, or a tensor of one element.
        first_order: Treat inner gradients as constants.
        allow_unused: Leave parameters that the loss does not use as they are, instead of raising.
            `None` takes the value of `allow_nograd`.
        allow_nograd: Leave frozen parameters as they are, instead of raising.
        adapt_only: The parameters that `adapt` changes, such as `model.head.parameters()` (ANIL).
            The others still get outer gradients. `None` adapts all.
        learn_lr: Learn an inner rate for each adapted element, starting at `lr` (Meta-SGD).
            The rates are `self.learned_lrs`, and are among `self.parameters()`.

    Example:
        >>> import torch
        >>> from torch.nn.functional import mse_loss
        >>> from wholebatch.meta import MAML
        >>> maml = MAML(torch.nn.Linear(3, 1), lr=0.1)
        >>> x, y = torch.randn(20, 3), torch.randn(20, 1)
        >>> learner = maml.clone()
        >>> learner.adapt(mse_loss(learner(x[:10]), y[:10]))
        >>> mse_loss(learner(x[10:]), y[10:]).backward()
        >>> maml.weight.grad.shape
        torch.Size([1, 3])
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor,
        first_order: bool = False,
        allow_unused: bool | None = None,
        allow_nograd: bool = False,
        *,
        adapt_only: Iterable[Tensor] | None = None,
        learn_lr: bool = False,
    ) -> None:
        super().__init__()
        _check_model(model)
        _check_lr(lr)
        self.module = model
        self.lr = lr
        self.first_order = first_order
        self.allow_unused = allow_nograd if allow_unused is None else allow_unused
        self.allow_nograd = allow_nograd
        self._is_learner = False
        # Names, unlike tensors, stay valid across clones and updates.
        self._adapted_names = None if adapt_only is None else _names_of(adapt_only, model)
        self._lr_index: dict[str, int] = {}
        if learn_lr:
            start = lr.item() if isinstance(lr, Tensor) else lr
            trainable = {name: p for name, p in self._adapted().items() if p.requires_grad}
            self._lr_index = {name: index for index, name in enumerate(trainable)}
            self.learned_lrs = nn.ParameterList(
                torch.full_like(p, start) for p in trainable.values()
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model."""
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # `copy` and `pickle` probe for special methods, at times on an empty instance.
            if name == "module" or name.startswith("__"):
                raise
        value = getattr(self.module, name)
        if isinstance(value, types.MethodType) and self._is_learner:
            return _twice_differentiable(value)
        return value

    def clone(
        self,
        first_order: bool | None = None,
        allow_unused: bool | None = None,
        allow_nograd: bool | None = None,
    ) -> Self:
        """Returns a learner: a copy to adapt, whose gradients flow back to this model.

        Only the parameters that `adapt` changes are copied. The others are shared, and so are
        buffers, so a learner's forward pass moves the model's running statistics. An option that
        is not `None` replaces this model's in the learner.

        If the model is a `DistributedDataParallel`, or this module lies in one, each `backward()`
        through a learner averages the gradients over the processes, except under `no_sync()`.
        """
        sources = [*self._adapted().values(), *self.module.buffers()]
        with torch.enable_grad():
            copies = {id(tensor): tensor.clone() for tensor in sources if tensor.requires_grad}
        if not self._is_learner:
            learners.average_outer_gradient(self, copies.values())
        learner = _copy_structure(self, {})
        _replace_tensors(learner.module, copies)
        learner._is_learner = True
        learner.first_order = _override(self.first_order, first_order)
        learner.allow_unused = _override(self.allow_unused, allow_unused)
        learner.allow_nograd = _override(self.allow_nograd, allow_nograd)
        return learner

    def adapt(
        self,
        loss: Tensor,
        first_order: bool | None = None,
        allow_unused: bool | None = None,
        allow_nograd: bool | None = None,
    ) -> None:
        """Takes one differentiable step of gradient descent on `loss`.

        An option that is not `None` replaces the learner's for this step.
        """
        if not self._is_learner:
            raise RuntimeError(
                "MAML.adapt: expected a learner, but got the model that is being meta-trained. "
                "Write `learner = maml.clone()`, then `learner.adapt(loss)`."
            )
        _check_loss(loss)
        params = self._trainable(_override(self.allow_nograd, allow_nograd))
        grads = torch.autograd.grad(
            loss,
            list(params.values()),
            create_graph=not _override(self.first_order, first_order),
            allow_unused=True,
        )
        unused = [name for name, grad in zip(params, grads, strict=True) if grad is None]
        if unused and not _override(self.allow_unused, allow_unused):
            raise RuntimeError(
                f"MAML.adapt: the loss does not depend on {_listed(unused)}. Compute it with this "
                "learner after its last step, or pass `allow_unused=True` to skip such parameters."
            )
        with torch.enable_grad():
            updated = {
                id(param): self._step(name, param, grad)
                for (name, param), grad in zip(params.items(), grads, strict=True)
                if grad is not None
            }
        _replace_tensors(self.module, updated)

    def _adapted(self) -> dict[str, Tensor]:
        names = self._adapted_names
        return {n: p for n, p in self.module.named_parameters() if names is None or n in names}

    def _trainable(self, allow_nograd: bool) -> dict[str, Tensor]:
        params = self._adapted()
        frozen = [name for name, param in params.items() if not param.requires_grad]
        if len(frozen) == len(params):
            raise RuntimeError("MAML.adapt: none of the parameters to adapt requires a gradient.")
        if frozen and not allow_nograd:
            raise RuntimeError(
                f"MAML.adapt: cannot adapt the frozen {_listed(frozen)}. "
                "Pass `allow_nograd=True` to skip such parameters."
            )
        return {name: param for name, param in params.items() if param.requires_grad}

    def _step(self, name: str, param: Tensor, grad: Tensor) -> Tensor:
        lr = self.learned_lrs[self._lr_index[name]] if name in self._lr_index else self.lr
        if isinstance(lr, Tensor):
            return param - (lr if lr.shape == param.shape else lr.reshape(())) * grad
        return param.add(grad, alpha=-lr)


def _override(default: bool, value: bool | None) -> bool:
    return default if value is None else value


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + rest


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"MAML: expected a torch.nn.Module, but got {type(model).__name__}.")
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules:
            raise TypeError(
                "MAML: a scripted or compiled module is bound to its weights and cannot be "
                "cloned. Pass the model as it was before `torch.jit` or `torch.compile`."
            )


def _check_lr(lr: object) -> None:
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError(
                f"MAML: expected one value for `lr`, but got shape {tuple(lr.shape)}. "
                "For a rate for each element, pass `learn_lr=True`."
            )
    elif isinstance(lr, bool) or not isinstance(lr, numbers.Real):
        raise TypeError(f"MAML: expected a number for `lr`, but got {type(lr).__name__}.")
    elif not 0 <= float(lr) < math.inf:
        raise ValueError(f"MAML: expected a finite `lr` of at least 0, but got {lr}.")


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"MAML.adapt: expected a tensor, but got {type(loss).__name__}.")
    if loss.numel() != 1:
        raise ValueError(
            f"MAML.adapt: expected a scalar loss, but got shape {tuple(loss.shape)}. "
            "Write `learner.adapt(loss.mean())`."
        )
    if not loss.requires_grad:
        raise RuntimeError(
            "MAML.adapt: the loss has no gradient. Adapting needs one even in evaluation, so "
            "compute the loss outside `torch.no_grad()`, from parameters that are not frozen."
        )


def _names_of(params: Iterable[Tensor], model: nn.Module) -> frozenset[str]:
    known = {id(param): name for name, param in model.named_parameters()}
    given = list(params) if isinstance(params, Iterable) else []
    if not given or any(id(param) not in known for param in given):
        raise ValueError(
            "MAML: expected one or more of the model's own parameters for `adapt_only`, "
            "as in `adapt_only=model.head.parameters()`."
        )
    return frozenset(known[id(param)] for param in given)


# Note [No cycles]
# A block learns that fast weights were dropped from their reference counts, and computes at exit
# those that are still alive. So a learner must die with its last reference, not at the next
# garbage collection: whatever points from a module's attributes back to the module is weak.


def _copy_structure(module: _ModuleT, memo: dict[int, Any]) -> _ModuleT:
    """Copies a tree of modules, sharing its tensors. A module used twice is copied once."""
    copy: _ModuleT | None = memo.get(id(module))
    if copy is not None:
        return copy
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return memo.setdefault(id(module), learners.Unwrapped(_copy_structure(module.module, memo)))  # type: ignore[no-any-return]
    copy = memo[id(module)] = object.__new__(type(module))
    state = vars(copy)
    for name, value in vars(module).items():
        if isinstance(value, types.MethodType) and _is_bound_to(value, module):
            value = types.MethodType(value.__func__, weakref.proxy(copy))  # Note [No cycles]
        state[name] = value.copy() if name in _TABLES else value
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else _copy_structure(child, memo)
    # `Module.compile` reroutes calls through this slot. Unlike a pair of hooks, it lets a `with`
    # statement restore the choice of kernels after any exception, Ctrl-C included.
    state["_compiled_call_impl"] = _LearnerCall(copy)
    return copy


def _is_bound_to(method: types.MethodType, module: nn.Module) -> bool:
    # Comparing attribute tables sees through the proxy that an earlier clone left.
    return getattr(method.__self__, "__dict__", None) is vars(module)


def _replace_tensors(root: nn.Module, new: dict[int, Tensor]) -> None:
    """Swaps parameters and buffers, given by `id`, wherever they occur, so that ties hold."""
    for module in root.modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            table.update({name: new[id(old)] for name, old in table.items() if id(old) in new})
        if isinstance(module, nn.RNNBase):
            _rnn.point_at(module)  # Until then it shares its list with the source.


class _LearnerCall:
    """Calls one module of a learner, with kernels that have a second derivative."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # Note [No cycles]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        assert module is not None
        with _unfused_rnn() if isinstance(module, nn.RNNBase) else _unfused_attention():
            return module._call_impl(*args, **kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        # A saved or deep-copied module must not call the one that it came from.
        return type(None), ()


def _twice_differentiable(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _unfused_attention():
            return method(*args, **kwargs)

    return call


def _unfused_attention() -> contextlib.AbstractContextManager[object]:
    flags: Any = torch.backends.cuda  # These govern the CPU's kernels too.
    fused = (
        flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    )
    if fused and torch.is_grad_enabled():
        return sdpa_kernel(SDPBackend.MATH)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _unfused_rnn() -> Iterator[None]:
    # `cudnn.flags` would also reset the options that it is not given.
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
