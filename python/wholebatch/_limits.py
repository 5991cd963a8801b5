"""Turns the limits that a user sets into values that C++ can take. C++ validates them."""

import math
import numbers

Memory = int | float | str | None

_MOST = 1 << 62


def checked_memory(memory: object) -> int | str | None:
    if memory is None:
        return None
    if isinstance(memory, str):
        return memory.encode(errors="replace").decode().replace("\0", "?")
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(
            f"wholebatch: cannot use {memory!r} as a memory budget. Give bytes, or text such as "
            '"2GiB", "500 MB" or "80%".'
        )
    count = float(memory)
    if not math.isfinite(count) or 0 < count < 1:
        raise ValueError(
            f"wholebatch: cannot use {memory!r} as a memory budget: a number counts bytes. Give a "
            'share of the free memory as text, such as "80%".'
        )
    return max(-_MOST, min(math.floor(count), _MOST))


def checked_micro_batch(micro_batch: object) -> int | None:
    if micro_batch is None:
        return None
    if isinstance(micro_batch, bool) or not isinstance(micro_batch, numbers.Integral):
        raise TypeError(f"wholebatch: micro_batch must be an integer or None, not {micro_batch!r}.")
    return max(-_MOST, min(int(micro_batch), _MOST))
