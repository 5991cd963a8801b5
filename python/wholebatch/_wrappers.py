"""What a block does about PyTorch's own wrappers of a function: compiled or transformed."""

import contextlib
import threading
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch._dynamo import eval_frame

_INSIDE_COMPILED = (
    "wholebatch: a block cannot be opened inside a function that torch.compile runs. Open it "
    "around the call instead, as in wholebatch.wrap(torch.compile(step))."
)


def check_splittable(tensor: Tensor, path: str) -> None:
    """Refuses a tensor that a transform of `torch.func` has wrapped."""
    if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        raise ValueError(
            f"wholebatch.split: {path} belongs to a torch.func transform. Split it before the "
            "transform takes it, as in vmap(f)(wholebatch.split(x))."
        )


def is_compiled(model: torch.nn.Module) -> bool:
    """Whether `torch.compile` was asked for a module or for any part of it."""
    return any(
        isinstance(module, eval_frame.OptimizedModule)
        or module._compiled_call_impl is not None
        or getattr(module, "_compiler_ctx", None) is not None  # Lightning has unwrapped it.
        for module in model.modules()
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
