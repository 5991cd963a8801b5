"""Hands the regions of sweeps to PyTorch's compiler. See Note [Regions]."""

import concurrent.futures
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._modes import Hooks

Replay = Callable[[list[Tensor]], list[Tensor]]
Function = Callable[..., Sequence[Tensor]]
#: Sizes, strides, dtype and device.
Type = tuple[list[int], list[int], torch.dtype, torch.device]

_OPTIONS = {
    "emulate_precision_casts": True,  # Half precision is rounded after each operator, as in ATen.
    "size_asserts": False,  # The engine checks the inputs itself.
    "compile_threads": 1,  # A pool of compilers would stay for good, outside the budget.
}


def _lower(replay: Replay, types: Sequence[Type]) -> Function:
    from torch._inductor import compile as compile_graph
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        inputs: list[Any] = [
            torch.empty_strided(sizes, strides, dtype=dtype, device=device)
            for sizes, strides, dtype, device in types
        ]
    with torch.no_grad():
        graph = make_fx(lambda *values: tuple(replay(list(values))), tracing_mode="fake")(*inputs)
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            function: Function = compile_graph(graph, inputs, _OPTIONS)
    return function


@functools.cache
def _thread_of(process: int) -> concurrent.futures.Executor:
    """The thread must not end. With no GPU, the first fake mode of PyTorch 2.11 registers a device
    guard that its thread owns, and the next `backward` would use it after it was freed.
    """
    return concurrent.futures.ThreadPoolExecutor(1, "wholebatch-compiler")


def _on_another_thread(replay: Replay, types: Sequence[Type]) -> Function:
    """That one has none of the block's modes, and no budget."""
    return _thread_of(os.getpid()).submit(_lower, replay, types).result()


_warned: set[str] = set()


def _warn_once(message: str, error: Exception) -> None:
    if message not in _warned:
        _warned.add(message)
        cause = str(error).strip().partition("\n")[0]
        Hooks.warn(f"wholebatch: {message} {type(error).__name__}: {cause}")


class Compiler:
    """That of one block. It shows a dot for each region that it is at work on."""

    def __init__(self) -> None:
        self._has_begun = False

    def _show(self, text: str) -> None:
        if not self._has_begun:
            self._has_begun, text = True, f"wholebatch: compiling {text}"
        print(text, end="", file=sys.stderr, flush=True)

    def compile(self, replay: Replay, types: Sequence[Type]) -> Function | None:
        self._show(".")
        try:
            return _on_another_thread(replay, types)
        except Exception as error:
            _warn_once("a part of the step could not be compiled, and runs as it is.", error)
            return None

    def close(self) -> None:
        if self._has_begun:
            self._has_begun = False
            print(file=sys.stderr)


@functools.cache
def works() -> bool:
    """Compiles a first function, which also loads the compiler before any budget is counted."""
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    compiler = Compiler()
    compiler._show("for the first time")
    try:
        _on_another_thread(lambda xs: [xs[0].sin() + 1], [([256], [1], torch.float32, device)])
    except Exception as error:
        compiler.close()
        _warn_once("compile=True has no effect, since Inductor does not work here.", error)
        return False
    compiler.close()
    return True
