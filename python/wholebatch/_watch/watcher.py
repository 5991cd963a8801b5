"""`watch`, the entry point of the leak finder."""

import os
import threading
import warnings
import weakref
from typing import Self

from .._extension import _C
from .._plot import draw_curve
from .findings import Finding, Findings
from .probes import Probes
from .roots import INSTALLED_FOLDERS, OWN_FOLDERS, Roots


class watch:
    """Finds memory that grows from step to step, and names what holds it.

    Call `step()` at the same point of each step or epoch. It reads a few counters, and searches
    only once one of them has risen for a while. Each finding is warned of once.

    Args:
        objects: Where to look first, such as the model and the optimizer. The variables of all
            running functions and of all modules are searched anyway.

    >>> import torch, warnings, wholebatch as wb
    >>> model, total = torch.nn.Linear(8, 1), 0
    >>> with wb.watch(model) as watcher, warnings.catch_warnings(action="ignore"):
    ...     for _ in range(20):
    ...         loss = model(torch.ones(8)).sum()
    ...         loss.backward()
    ...         total += loss
    ...         watcher.step()
    >>> [(finding.kind, finding.holder) for finding in watcher.findings]
    [('running loss', 'total')]
    """

    def __init__(self, *objects: object) -> None:
        self._objects = objects
        self._run: _Run | None = None
        self._findings = Findings()
        self._curve: list[list[int]] = []

    @property
    def findings(self) -> list[Finding]:
        """What is growing, oldest first. One that turns out to have a bound is taken back."""
        return self._findings.current()

    def __enter__(self) -> Self:
        if self._run is not None:
            raise RuntimeError("wholebatch: this watch is already open. Make another one.")
        self._findings = Findings()
        self._run = _Run(self._objects)
        return self

    def __exit__(self, *_: object) -> None:
        run, self._run = self._run, None
        if run is not None and run.is_ours():
            with run.lock:
                self._curve = run.curve()
                run.close()

    def step(self) -> None:
        """Marks the end of a step or an epoch. In a forked process it does nothing."""
        if (run := self._run) is None:
            raise RuntimeError(
                "wholebatch: step() needs an open watch. Write `with wb.watch(model) as watcher:` "
                "around the loop."
            )
        if not run.is_ours():
            return
        with run.lock:
            new = run.step(self._findings)
        for finding in new:
            warnings.warn(f"wholebatch: {finding}", stacklevel=2)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws memory over the steps so far into an image file, with the findings marked.

        Needs matplotlib. The format follows the file's extension.
        """
        curve = self._curve
        if (run := self._run) is not None and run.is_ours():
            with run.lock:
                curve = run.curve()
        draw_curve(path, curve, [(finding.step, finding.holder) for finding in self.findings])


class _Run:
    """An open watch."""

    def __init__(self, objects: tuple[object, ...]) -> None:
        self.lock = threading.Lock()
        self._process = os.getpid()
        self._objects = objects
        self._probes = Probes()
        self._steps = 0
        self._watchers = [_C.Watcher(OWN_FOLDERS, INSTALLED_FOLDERS)]
        # A search calls into Python from other threads, so it must end before the interpreter.
        self.close = weakref.finalize(self, self._watchers.clear)

    def is_ours(self) -> bool:
        return self._process == os.getpid()

    def curve(self) -> list[list[int]]:
        return self._watchers[0].curve() if self._watchers else []

    def step(self, findings: Findings) -> list[Finding]:
        if not self._watchers:
            return []
        self._steps += 1
        if self._steps.bit_count() == 1:
            self._probes.discover(self._objects)
        try:
            return self._judge(Roots(self._objects), findings)
        finally:
            self._watchers[0].resume()

    def _judge(self, roots: Roots, findings: Findings) -> list[Finding]:
        verdict = self._watchers[0].step(*self._probes.read(), roots.gather)
        return [] if verdict is None else findings.update(verdict, roots, self._steps)
