import json
import os
from dataclasses import dataclass, field

from ._plot import Phase, draw


@dataclass(frozen=True)
class Sweep:
    """One pass over a batch of `rows`, `micro_batch` at a time."""

    rows: int
    micro_batch: int
    cause: str


@dataclass(frozen=True)
class WholeOp:
    """An operator that took a split tensor whole, `count` times, at the user's line `where`."""

    name: str
    where: str
    count: int


@dataclass(frozen=True, repr=False)
class Report:
    """What a block did. It prints as a table. docs/reference.md describes the fields."""

    device: str
    is_estimate: bool
    budget_bytes: int
    peak_bytes: int
    predicted_bytes: int
    unsplit_bytes: int
    graph_bytes: int
    spilled_bytes: int
    recompute_ratio: float
    counter_draws: int
    collectives: int
    collective_bytes: int
    whole_ops: list[WholeOp]
    sweeps: list[Sweep]
    _phases: list[Phase] = field(compare=False)
    _json: str = field(compare=False)
    _table: str = field(compare=False)

    def to_json(self) -> str:
        """The fields as a JSON object, with the format's `version`."""
        return self._json

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws memory over the step into an image file, with the sweeps and the budget marked.

        Needs matplotlib. The format follows the file's extension.
        """
        draw(path, self._phases, self.budget_bytes, None if self.is_estimate else self.peak_bytes)

    def __repr__(self) -> str:
        return self._table


def report_of(text: str, table: str) -> Report:
    """The report that the engine wrote as JSON and as a table."""
    fields = json.loads(text)
    del fields["version"]
    fields["recompute_ratio"] = float(fields["recompute_ratio"])
    fields["whole_ops"] = [WholeOp(**op) for op in fields["whole_ops"]]
    fields["sweeps"] = [Sweep(**sweep) for sweep in fields["sweeps"]]
    fields["_phases"] = [Phase(**phase) for phase in fields.pop("phases")]
    return Report(**fields, _json=text, _table=table)
