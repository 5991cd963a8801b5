"""Time and memory, as the benchmarks take them. Memory needs Linux."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import wholebatch as wb

Key = TypeVar("Key", bound=Hashable)
Step = Callable[[], object]

MIB = 1 << 20
M_MMAP_THRESHOLD = -3


def median_seconds(steps: Mapping[Key, Step], rounds: int) -> dict[Key, float]:
    """The steps take turns in each round, so that a busy neighbour slows them alike."""
    taken: dict[Key, list[float]] = {key: [] for key in steps}
    for _ in range(rounds):
        for key, step in steps.items():
            began = time.perf_counter()
            step()
            taken[key].append(time.perf_counter() - began)
    return {key: statistics.median(seconds) for key, seconds in taken.items()}


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    fields = {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
    name = ", ".join(f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields)
    threads, instructions = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    return f"{fields.get('model name', 'unnamed')} ({name}), {instructions}, {threads} threads"


def products_of(step: Step) -> Step:
    """Only the step's matrix products, convolutions and attention, as PyTorch computes them."""
    calls: list[Step] = []

    class Collector(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            call = functools.partial(func, *args, **(kwargs or {}))
            if func.overloadpacket in flop_registry or "attention" in func.name():
                calls.append(call)
            return call()

    @torch.no_grad()
    def products() -> None:
        for call in calls:
            call()

    with Collector():
        step()
    return products


def resident_bytes(field: str = "VmRSS:") -> int:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) * 1024


def peak_mebibytes(step: Step) -> float:
    """The growth of the resident set from a start with nothing cached.

    From here on malloc maps each tensor by itself. That keeps fragmentation out of the peers'
    figures, but it slows PyTorch down, so no timing may follow in the same process.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 64 << 10)
    libc.malloc_trim(0)
    wb.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    step()
    return (resident_bytes("VmHWM:") - before) / MIB
