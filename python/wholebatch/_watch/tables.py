"""Tells a cache with one entry for each shape from a cache that grows without bound.

While shapes vary, both gain an entry at most steps, so their keys must tell. The keys of the first
kind are made of sizes, and of a few values that recur, such as a device or a layer.
"""

import dataclasses
import itertools
import numbers
import operator
import re
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from .paths import Link
from .roots import attributes, is_a

#: Tables whose items are their keys.
_PLAIN = (list, set, deque)
_MOST_KEYS = 4096
_MOST_DEPTH = 4
#: So many numbers, each larger than the last, are taken for a count.
_LEAST_COUNT = 8
_NUMBER = re.compile(r"[0-9]{1,20}")


def is_keyed_by_shape(links: list[Link], sizes: set[int]) -> bool:
    """Whether the innermost table on the path may have one entry for each shape.

    `sizes` are those of the tensors of the last few steps.
    """
    tables = [link.value for link in links if type(link.value) in _PLAIN or is_a(link.value, dict)]
    entries = list(itertools.islice(_entries(tables[-1]), _MOST_KEYS))[::-1] if tables else []
    if len({len(value) for _, value in entries if type(value) in (list, deque)}) > 1:
        return False  # Its entries are lists that grow, whatever their keys.
    keys = [list(_parts(key)) for key, _ in entries]
    older, newer = keys[: len(keys) // 2], keys[len(keys) // 2 :]
    known = set(itertools.chain.from_iterable(older))
    # The last few steps need not have had the largest shape.
    largest = 2 * max(sizes, default=0)

    def is_expected(part: Hashable) -> bool:
        return part in known or (type(part) is int and abs(part) <= largest)

    expected = sum(all(map(is_expected, key)) for key in newer)
    return 2 * expected >= len(newer) and not _count_steps(keys, sizes)


def _entries(table: Any, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """Keys and values, newest first. The key of a nested entry is a tuple of the keys above it."""
    if type(table) in _PLAIN:
        yield from ((item, None) for item in list(table)[::-1])
        return
    for key, value in list(dict.items(table))[::-1]:
        if is_a(value, dict) and value and depth < _MOST_DEPTH:
            yield from (((key, inner), leaf) for inner, leaf in _entries(value, depth + 1))
        else:
            yield key, value


def _parts(key: Any, depth: int = 0) -> Iterator[Hashable]:
    """The integers in a key, and stand-ins for the rest whose comparison runs no user code."""
    if type(key) is str:
        yield from map(int, _NUMBER.findall(key))
        yield _NUMBER.sub("#", key)
    elif issubclass(type(key), numbers.Integral):
        yield operator.index(key)
    elif type(key) in (float, bytes, torch.device):
        yield type(key).__name__, key
    elif depth < _MOST_DEPTH and (members := _members(key)) is not None:
        for member in members:
            yield from _parts(member, depth + 1)
    else:
        yield "object", id(key)


def _members(key: Any) -> list[object] | None:
    kind: Any
    for kind in (tuple, list, frozenset):
        if is_a(key, kind):
            return list(kind.__iter__(key))
    return list(attributes(key).values()) if dataclasses.is_dataclass(type(key)) else None


def _count_steps(keys: list[list[Hashable]], sizes: set[int]) -> bool:
    """Whether one number in the keys only rises, and is not the size of a recent tensor."""
    for column in zip(*keys, strict=False):
        values = [value for value, _ in itertools.groupby(column) if type(value) is int]
        rises = len(values) >= _LEAST_COUNT and all(a < b for a, b in itertools.pairwise(values))
        if rises and sizes.isdisjoint(range(values[-1] - 1, values[-1] + 2)):
            return True
    return False
