"""The wrappers that one block has met."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from .team import Team

if TYPE_CHECKING:
    from .ddp import Replica
    from .fsdp import Shards


class Wrappers:
    """Ctrl-C can cut any method short, so `close` and `undo` may be repeated."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._replicas: dict[nn.Module, Replica] = {}
        self._shards: Shards | None = None

    def replica(self, wrapper: nn.Module) -> "Replica":
        from .ddp import Replica  # PyTorch can be built without torch.distributed.

        if wrapper not in self._replicas:
            self._replicas[wrapper] = Replica(self.team, wrapper)
        return self._replicas[wrapper]

    def shards(self) -> "Shards":
        from .fsdp import Shards

        if self._shards is None:
            self._shards = Shards(self.team)
        return self._shards

    def _members(self) -> list["Replica | Shards"]:
        return [*([self._shards] if self._shards else []), *self._replicas.values()]

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Goes around a backward pass that is not part of another."""
        for member in self._members():
            member.before_backward()
        yield
        for member in self._members():
            member.after_backward()

    def close(self) -> None:
        for member in self._members():
            member.close()

    def note_success(self) -> None:
        self.team.note_success(has_wrappers=bool(self._members()))

    def undo(self) -> None:
        for member in self._members():
            member.undo()
        self.team.note_failure()
