"""What a block does about PyTorch's own wrappers of a model: compiled, transformed or parallel."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame

_DDP = (
    "wholebatch: a DistributedDataParallel wrapper cannot run in a block, because it sends "
    "gradients from other threads during backward(), before a block has computed them. Call "
    "model.module in the block. Then either pass batch_across=torch.distributed.group.WORLD, or "
    "call wholebatch.distributed.average_gradients(model.parameters()) after the block."
)
_FSDP = (
    "wholebatch: an FSDP model cannot run in a block, because it frees each layer's weights after "
    "use, and a block needs them for every micro-batch. Use an unsharded model, or pass "
    "enabled=False."
)
_DATA_PARALLEL = (
    "wholebatch: a block budgets one device, but this DataParallel wrapper spreads the batch over "
    "{count}. Call model.module in the block."
)
_INSIDE_COMPILED = (
    "wholebatch: a block cannot be opened inside a function that torch.compile runs. Open it "
    "around the call instead, as in wholebatch.wrap(torch.compile(step))."
)


def enter_region(_engine: object, func: Callable[..., Any], label: str, *args: Any) -> Any:
    """Opens a region of the profiler, unless it is the forward pass of a parallel wrapper.

    Each wrapper opens one before it changes anything. A global module hook would also find them,
    but would slow every module of every thread, and make `torch.compile` warn.
    """
    if label == "DistributedDataParallel.forward":
        raise RuntimeError(_DDP)
    if label.startswith(("FullyShardedDataParallel.forward", "FSDP::")):
        raise RuntimeError(_FSDP)
    if label == "DataParallel.forward" and (count := _replicas_of_caller()) > 1:
        raise RuntimeError(_DATA_PARALLEL.format(count=count))
    return func(label, *args)


def _replicas_of_caller() -> int:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.DataParallel.forward.__code__:
        frame = frame.f_back
    return 0 if frame is None else len(frame.f_locals["self"].device_ids)


def check_splittable(tensor: Tensor, path: str) -> None:
    """Refuses a tensor that a transform of `torch.func` has wrapped."""
    if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        raise ValueError(
            f"wholebatch.split: {path} belongs to a torch.func transform. Split it before the "
            "transform takes it, as in vmap(f)(wholebatch.split(x))."
        )


class _EagerStance:
    """The compiler's stance belongs to the process, so the last block to end restores it."""

    lock = threading.RLock()
    users: ClassVar[set[object]] = set()
    before: eval_frame.DynamoStance | None = None


def stop_compiling(user: object) -> None:
    """Runs compiled functions as they were written, since compiled kernels need real memory."""
    with _EagerStance.lock:
        _EagerStance.users.add(user)
        if _EagerStance.before is None:
            _EagerStance.before = eval_frame._stance
            try:
                torch.compiler.set_stance("force_eager")
            except RuntimeError as error:
                raise RuntimeError(_INSIDE_COMPILED) from error


def resume_compiling(user: object) -> None:
    """Undoes any part of `stop_compiling`. It may be repeated, and called on any thread."""
    with _EagerStance.lock:
        _EagerStance.users.discard(user)
        if not _EagerStance.users and _EagerStance.before is not None:
            eval_frame._stance = _EagerStance.before
            _EagerStance.before = None


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Runs compiled functions as a block would."""
    user = object()
    try:
        stop_compiling(user)
        yield
    finally:
        resume_compiling(user)
