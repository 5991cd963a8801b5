"""Turns the growth that a search has measured into findings."""

import ast
import dataclasses
import gc
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torch import Tensor
from torch.optim import Optimizer

from .._extension import _C
from .bounds import Uses, room_left
from .paths import Link, links_of, spell
from .roots import Roots, is_a
from .tables import is_keyed_by_shape

if TYPE_CHECKING:
    from .._C import _Growth, _Verdict

Kind = Literal[
    "optimizer state",
    "running loss",
    "hidden state",
    "create_graph",
    "tensors",
    "objects",
    "garbage",
    "native",
]

#: What grows, and the usual fix.
_ADVICE: dict[Kind, tuple[str, str]] = {
    "optimizer state": (
        "it gains keys that are in no parameter group",
        "Looking up a new Parameter in optimizer.state adds an entry. Keep the same Parameter "
        "objects, as wholebatch.nn.WeightDrop and wholebatch.optim.NTASGD do.",
    ),
    "running loss": (
        "it keeps the autograd history of every step",
        "Add loss.item() or loss.detach() to it, not the loss itself.",
    ),
    "hidden state": (
        "it is carried from step to step with its autograd history",
        "Call detach() on it between steps, or update it under torch.no_grad().",
    ),
    "create_graph": (
        "backward(create_graph=True) leaves a cycle between a leaf and its gradient",
        "Use torch.autograd.grad(..., create_graph=True), or set .grad to None after use.",
    ),
    "tensors": (
        "it holds ever more tensor memory",
        "Store numbers from item(), or bound the container, as deque(maxlen=...) does. Detach "
        "whatever you must keep.",
    ),
    "objects": (
        "it holds ever more Python objects or arrays",
        "Bound the container, as deque(maxlen=...) does, or write its contents to disk.",
    ),
    "garbage": (
        "reference cycles hold it until the garbage collector runs",
        "Break the cycle, say with a weakref, or call gc.collect() now and then.",
    ),
    "native": (
        "it is outside tensors, and no Python object accounts for it",
        "Suspect a native library or an extension: a handle that is never closed, or a cache. A "
        "native profiler such as heaptrack shows the caller.",
    ),
}
_UNREACHED_FIX = "Suspect an extension, or a hook or a function that only C++ code refers to."
_WITHOUT_HOLDER: dict[Kind, str] = {
    "create_graph": "the .grad of leaves that no variable refers to",
    "tensors": "code outside Python",
    "garbage": "uncollected garbage",
    "native": "native memory",
}
#: If more holders than this share a kind and a line, only the first is reported.
_MOST_ALIKE = 3


@dataclass(frozen=True)
class Finding:
    """Something that grows without bound. It prints as the text of its warning.

    Attributes:
        kind: What sort of leak it is. docs/long-runs.md lists them.
        holder: The path to what holds the memory, such as "optimizer.state".
        bytes_per_step: How fast it grows.
        device: Where the memory is.
        where: The file and line that made the memory, if that is known.
        steps_left: Until the device is full, at that rate.
        fix: What usually cures it.
        step: The call of `step()` that found it.
    """

    __module__ = "wholebatch"

    kind: Kind
    holder: str
    bytes_per_step: int
    device: str
    where: str | None
    steps_left: int
    fix: str
    step: int

    def __str__(self) -> str:
        made = "" if self.where is None else f" The memory is made at {self.where}."
        return (
            f"{self.holder} grows by {_C.format_bytes(self.bytes_per_step)} a step on "
            f"{self.device}: {_ADVICE[self.kind][0]}.{made} At this rate memory runs out in about "
            f"{self.steps_left:,} steps. {self.fix}"
        )


@dataclass
class _Suspect:
    kind: Kind
    links: list[Link]
    growth: "_Growth"

    @property
    def holder(self) -> str:
        return spell(self.links) or _WITHOUT_HOLDER[self.kind]


@dataclass
class _Record:
    finding: Finding
    #: The scale of the search that found it. Only a longer search may take it back.
    scale: int
    is_current: bool = True


class Findings:
    """All that a watch has warned of."""

    def __init__(self) -> None:
        self._records: list[_Record] = []

    def current(self) -> list[Finding]:
        return [record.finding for record in self._records if record.is_current]

    def update(self, verdict: "_Verdict", roots: Roots, step: int) -> list[Finding]:
        """Takes in the result of a search, and returns the findings that are new."""
        suspects = [_suspect(growth, roots) for growth in verdict["growths"]]
        if verdict["is_review"]:
            self._take_back(suspects, verdict["scale"])
        files: dict[str, ast.Module] = {}
        leaks = [s for s in suspects if _is_leak(s, verdict, files)]
        new = []
        for finding in (_finding(group, links, step) for group, links in _merged(leaks)):
            for record in self._records:
                if _is_same(known := record.finding, finding.kind, finding.holder):
                    record.is_current = True
                    if known.holder == finding.holder:
                        where = known.where or finding.where
                        record.finding = dataclasses.replace(finding, where=where, step=known.step)
                    break
            else:
                self._records.append(_Record(finding, verdict["scale"]))
                new.append(finding)
        return new

    def _take_back(self, suspects: list[_Suspect], scale: int) -> None:
        for record in self._records:
            known = record.finding
            # A running loss is a mistake even if each epoch resets it. Garbage seems to stop
            # growing only because the search collects it.
            if known.kind in ("running loss", "garbage") or scale <= record.scale:
                continue
            if suspects and known.holder in _WITHOUT_HOLDER.values():
                continue  # Other growth can hide it.
            record.is_current &= any(_is_same(known, s.kind, s.holder) for s in suspects)


def _is_same(known: Finding, kind: Kind, holder: str) -> bool:
    short, long = sorted((known.holder, holder), key=len)
    is_inside = long.startswith(short) and long[len(short) :][:1] in ("", ".", "[")
    return known.kind == kind and (is_inside or kind == "create_graph")


def _suspect(growth: "_Growth", roots: Roots) -> _Suspect:
    links = links_of(growth["path"], roots) if growth["path"] else []
    kind: Kind = "tensors"
    if growth["has_grad_with_graph"]:
        kind = "create_graph"
    elif growth["kind"] == "history":
        is_scalar = is_a(tensor := growth["path"][-1], Tensor) and tensor.numel() == 1
        kind = "running loss" if is_scalar else "hidden state"
        while len(links) > 1 and _is_all_history(links[-2].value):
            links.pop()  # An LSTM's state is a pair.
    elif growth["kind"] in ("objects", "garbage", "native"):
        kind = growth["kind"]  # type: ignore[assignment]
    if _stray_keys(links):
        kind = "optimizer state"
    return _Suspect(kind, links, growth)


def _is_all_history(value: object) -> bool:
    if is_a(value, Tensor):
        return value.requires_grad and value.numel() > 1
    return isinstance(value, tuple | list) and all(map(_is_all_history, value))


def _stray_keys(links: list[Link]) -> int | None:
    """If the path ends at an optimizer's state, how many of its keys are in no group."""
    if len(links) < 2 or not is_a(owner := links[-2].value, Optimizer):
        return None
    if links[-1].value is not owner.state:
        return None
    params = {id(param) for group in owner.param_groups for param in group["params"]}
    return sum(id(key) not in params for key in list(owner.state))


def _is_leak(suspect: _Suspect, verdict: "_Verdict", files: dict[str, ast.Module]) -> bool:
    """Growth that seems to have a bound is a leak only if memory will run out first."""
    growth, links = suspect.growth, suspect.links
    if (stray := _stray_keys(links)) is not None:
        # With no stray key, parameters are getting their first updates one by one.
        return stray > 0 or growth["is_urgent"]
    if growth["kind"] == "aliases":
        return False
    if (room := room_left(links)) is not None:
        return growth["is_urgent"] and room > growth["steps_left"]
    if growth["is_urgent"]:
        return True
    if suspect.kind == "garbage":
        return not gc.isenabled()
    uses = Uses(links, files)
    if uses.reset_it() or (growth["kind"] != "history" and uses.cap_it()):
        return False
    is_cache = verdict["saw_shapes_vary"] and uses.memoize_in_it()
    if is_cache and is_keyed_by_shape(links, verdict["sizes"]):
        return False
    return growth["is_open_ended"] or uses.extend_it()


def _merged(suspects: list[_Suspect]) -> Iterator[tuple[list[_Suspect], list[Link]]]:
    """Groups the holders that one mistake accounts for. Each group comes with its path."""
    groups = defaultdict(list)
    for suspect in suspects:
        where = "" if suspect.kind == "create_graph" else suspect.growth["where"]
        groups[suspect.kind, where].append(suspect)
    for (kind, _), group in groups.items():
        shared = group[0].links
        for suspect in group:
            while spell(shared) != spell(suspect.links[: len(shared)]):
                shared = shared[:-1]
        if shared and isinstance(shared[-1].value, dict | list | tuple):
            yield group, shared
        elif kind in ("hidden state", "create_graph") or len(group) > _MOST_ALIKE:
            yield group, group[0].links
        else:
            yield from (([suspect], suspect.links) for suspect in group)


def _finding(group: list[_Suspect], links: list[Link], step: int) -> Finding:
    kind, first = group[0].kind, group[0].growth
    alike = [suspect.growth for suspect in group if suspect.growth["device"] == first["device"]]
    rate = sum(growth["bytes_per_step"] for growth in alike)
    return Finding(
        kind=kind,
        holder=spell(links) or _WITHOUT_HOLDER[kind],
        bytes_per_step=max(round(rate), 1),
        device=first["device"],
        where=first["where"] or None,
        steps_left=round(first["steps_left"] * first["bytes_per_step"] / rate),
        fix=_UNREACHED_FIX if kind == "tensors" and not links else _ADVICE[kind][1],
        step=step,
    )
