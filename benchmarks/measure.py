"""Time and memory, as the benchmarks take them. Memory needs Linux."""

import ctypes
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TypeVar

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
