"""The methods of PyTorch's wrappers that are replaced while any block is open.

A global module hook would also find the wrappers, but would slow every module of every thread, and
make `torch.compile` warn.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import sync_batch_norm
from .wrappers import Wrappers

Method = Callable[..., Any]

_OLD_FSDP = (
    "wholebatch: a FullyShardedDataParallel wrapper cannot run in a block. Shard the model with "
    "torch.distributed.fsdp.fully_shard instead, or pass enabled=False."
)
_DATA_PARALLEL = (
    "wholebatch: a block budgets one device, but this DataParallel wrapper spreads the batch over "
    "{count}. Call model.module in the block."
)


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _data_parallel(_: Wrappers, forward: Method, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(wrapper.device_ids) > 1:
        raise RuntimeError(_DATA_PARALLEL.format(count=len(wrapper.device_ids)))
    return forward(wrapper, *args, **kwargs)


def _old_fsdp(*_args: Any, **_kwargs: Any) -> None:
    raise RuntimeError(_OLD_FSDP)


def _before_ddp(block: Wrappers, _: Method, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return block.replica(wrapper).before_forward(args, kwargs)


def _after_ddp(block: Wrappers, _: Method, wrapper: Any, output: Any) -> Any:
    block.replica(wrapper).after_forward()
    return output


def _sync_batch_norm(block: Wrappers, _: Method, *args: Any) -> Any:
    return sync_batch_norm.apply(block.team, *args)


def _as_outside(_: Wrappers, method: Method, *args: Any) -> Any:
    with _unrecorded():
        return method(*args)


def _begin_forward(block: Wrappers, method: Method, state: Any, *args: Any) -> Any:
    block.shards().begin_forward(state)
    return method(state, *args)


def _unshard(block: Wrappers, _: Method, group: Any, *_args: Any, **_kwargs: Any) -> None:
    if not (shards := block.shards()).knows(group):
        with _unrecorded():
            group.wait_for_unshard()  # A call before the block may have left it gathered.
            group._to_sharded()
            shards.add(group)
    shards.unshard(group)


def _before_group(block: Wrappers, method: Method, group: Any, _: Any, *inputs: Any) -> Any:
    _unshard(block, method, group)
    return inputs


def _after_group(block: Wrappers, _: Method, group: Any, *rest: Any) -> Any:
    block.shards().end_forward(group)
    return rest[-1]


def _reshard(block: Wrappers, method: Method, group: Any) -> None:
    block.shards().hide(group)
    _as_outside(block, method, group)


@functools.cache
def _handlers(has_processes: bool) -> list[tuple[type, str, Method]]:
    """Each takes the block's wrappers, the method that it replaces, and that one's arguments."""
    handlers: list[tuple[type, str, Method]] = [(nn.DataParallel, "forward", _data_parallel)]
    if not has_processes:
        return handlers
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    return [
        *handlers,
        (nn.parallel.DistributedDataParallel, "_pre_forward", _before_ddp),
        (nn.parallel.DistributedDataParallel, "_post_forward", _after_ddp),
        (nn.modules._functions.SyncBatchNorm, "apply", _sync_batch_norm),
        (FullyShardedDataParallel, "forward", _old_fsdp),
        (FSDPState, "_root_pre_forward", _begin_forward),
        (FSDPState, "_register_pre_backward_hook", lambda *args: args[-1]),
        (FSDPParamGroup, "lazy_init", _as_outside),
        (FSDPParamGroup, "pre_forward", _before_group),
        (FSDPParamGroup, "post_forward", _after_group),
        (FSDPParamGroup, "unshard", _unshard),
        (FSDPParamGroup, "_to_sharded", _reshard),
    ]


_lock = threading.RLock()
_users: set[object] = set()
#: What each class itself had under the name, or None if it inherits that.
_replaced: dict[tuple[type, str], object] = {}


def _patched(method: Method, handler: Method, current: Callable[[], Wrappers | None]) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        block = current()
        return method(*args, **kwargs) if block is None else handler(block, method, *args, **kwargs)

    return call


def install(user: object, current: Callable[[], Wrappers | None]) -> None:
    """`current` gives the wrappers of the calling thread's block."""
    has_processes = torch.distributed.is_available() and torch.distributed.is_initialized()
    with _lock:
        _users.add(user)
        for owner, name, handler in _handlers(has_processes):
            if (owner, name) not in _replaced:
                _replaced[owner, name] = vars(owner).get(name)
                setattr(owner, name, _patched(getattr(owner, name), handler, current))


def remove(user: object) -> None:
    """Undoes any part of `install`. It may be repeated, and called on any thread."""
    with _lock:
        _users.discard(user)
        for (owner, name), method in [] if _users else list(_replaced.items()):
            if method is not None:
                setattr(owner, name, method)
            elif name in vars(owner):
                delattr(owner, name)
            del _replaced[owner, name]
