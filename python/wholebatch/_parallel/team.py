"""The process group with which a block communicates for a model's wrapper."""

import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch.distributed as dist

from .._extension import _C

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

#: A line of the user's code that opens a block.
Site = tuple[types.CodeType, int]

#: The group with which each site's last block communicated.
_groups: "weakref.WeakValueDictionary[Site, ProcessGroup]" = weakref.WeakValueDictionary()


def find_site(is_library: Callable[[str], object]) -> Site | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    frame = sys._getframe()
    while frame.f_back and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


class Team:
    def __init__(
        self, engine: _C.Engine, batch_across: "ProcessGroup | None", site: Site | None
    ) -> None:
        self.engine, self.group, self._site = engine, batch_across, site
        self.shares_batch = batch_across is not None
        self._is_assembled = False

    def can_join(self, group: "ProcessGroup") -> bool:
        ranks = dist.get_process_group_ranks
        return self.group is None or self.group is group or ranks(self.group) == ranks(group)

    def join(self, group: "ProcessGroup", *, assembles: bool) -> None:
        """From now on the others hear of a failure. If it `assembles`, all make this call."""
        if not self.can_join(group):
            assert self.group is not None
            other = "batch_across" if self.shares_batch else "another wrapper in this block"
            raise RuntimeError(
                "wholebatch: a block works with one set of processes, but this model's wrapper has "
                f"the ranks {dist.get_process_group_ranks(group)}, and {other} has "
                f"{dist.get_process_group_ranks(self.group)}. Give both the same ranks."
            )
        self.engine.join(self.group or group, assembles)
        self.group = self.group or group
        self._is_assembled |= assembles

    def note_success(self, has_wrappers: bool) -> None:
        if self._site is None or self.shares_batch:
            return
        if self.group is not None and self._is_assembled:
            _groups[self._site] = self.group
        elif not has_wrappers:
            _groups.pop(self._site, None)

    def note_failure(self) -> None:
        """A block that fails before it calls the model goes by the last one from the same line."""
        group = None if self._site is None or self.group else _groups.get(self._site)
        if group in dist.distributed_c10d._world.pg_map and self.engine.is_open():
            assert group is not None
            self.engine.join(group, False)
