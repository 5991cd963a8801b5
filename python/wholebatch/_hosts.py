"""What the adapters do to a host: the model or trainer whose loop calls the step.

An adapter overrides methods on the host's instance. The host keeps its class, so subclasses work,
and its checkpoints do not refer to wholebatch. This module does not load PyTorch.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ._report import Report

Method = Callable[..., Any]


class _Override:
    """An overridden method. A closure would not do, since Lightning pickles its trainer."""

    def __init__(self, owner: object, name: str, handler: Method) -> None:
        self.owner, self.name, self.handler = owner, name, handler
        hidden = vars(owner).get(name)
        self.hidden: Method | None = hidden.hidden if isinstance(hidden, _Override) else hidden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.hidden or getattr(type(self.owner), self.name).__get__(self.owner)
        return self.handler(method, *args, **kwargs)


def override(owner: object, name: str, handler: Method) -> None:
    """Sends calls of a method to `handler(method, ...)`, in place of any earlier handler."""
    # A host that has no such method would never call the handler, and so would have no budget.
    if not callable(getattr(owner, name, None)):
        raise RuntimeError(
            f"wholebatch: the adapter needs the method `{name}`, which this release's "
            f"{type(owner).__name__} lacks. Install a release that wholebatch was tested with, or "
            "a newer wholebatch. docs/installing.md lists them."
        )
    vars(owner)[name] = _Override(owner, name, handler)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute of an instance until the `with` block ends."""
    members = vars(owner)
    before = {name: members[name]} if name in members else {}
    members[name] = value
    try:
        yield
    finally:
        del members[name]
        members.update(before)


def add_report(host: Any) -> None:
    """Gives the host its `report`, unless it uses that name itself."""
    if not isinstance(getattr(host, "report", None), Report | None):
        raise ValueError(
            f"wholebatch: wrap stores its report as `report`, but this {type(host).__name__} "
            "already has a member of that name. Rename it."
        )
    host.report = None


def explain_accumulation(
    setting: str, steps: int | None, batch_size: str, *, counts_tokens: bool = False
) -> None:
    """Warns if the host accumulates gradients over `steps` batches.

    A host that `counts_tokens` divides each batch's loss by the tokens of all of them.
    """
    if steps is None or steps <= 1:
        return
    lost = "BatchNorm statistics, negatives or a loss's denominator as one large batch would"
    if counts_tokens:
        lost = (
            "BatchNorm statistics, negatives or the balance of experts as one large batch would. "
            "Their tokens are counted together, so a loss that only sums over tokens and divides "
            "by that count loses nothing"
        )
    warnings.warn(
        f"wholebatch: {setting}={steps} accumulates gradients on top of the budget. Each batch is "
        f"exact, but the {steps} batches of an update do not share {lost}. For the full-batch "
        f"result with any loss, remove {setting} and multiply {batch_size} by {steps}: the budget "
        "keeps the memory down.",
        stacklevel=2,
    )
