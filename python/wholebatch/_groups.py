"""Checks the process groups that users pass, and tells a group of a failure."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch.distributed as dist

from ._extension import _C

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def checked_group(group: object, name: str) -> "ProcessGroup":
    """`name` is the name of the argument, for the error message."""
    if dist.is_available() and isinstance(group, dist.ProcessGroup):
        return group
    if dist.is_available() and type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"wholebatch: this process is no member of the group given as {name}. Make the call "
            "only on the ranks that were passed to new_group."
        )
    raise TypeError(
        f"wholebatch: {name} must be a process group, such as torch.distributed.group.WORLD or a "
        f"device mesh's get_group(), but it is {group!r}."
    )


@contextlib.contextmanager
def announcing(group: "ProcessGroup | None") -> Iterator[None]:
    """If the body raises, the group's other processes do too, at their next call of wholebatch."""
    try:
        yield
    except BaseException as error:
        if group is not None:
            _C.announce_failure(error, group)
        raise
