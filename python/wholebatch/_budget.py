"""The block, and the functions that are called inside it."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

import torch
from torch.nn.utils.rnn import PackedSequence

from . import _inductor, _journal, _modes, _objects, _trees, _wrappers
from ._errors import BudgetError
from ._extension import _C
from ._groups import announcing, checked_group
from ._limits import Memory, checked_memory, checked_micro_batch
from ._modes import DispatchMode, FunctionMode, Hooks, active_mode, has_gradient_hooks
from ._parallel import Wrappers, patches
from ._parallel.team import Team, find_site
from ._report import Report, report_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Tree = TypeVar("Tree")
Method = TypeVar("Method", bound=Callable[..., Any])


class _Session:
    """An open block: its engine, the modes that feed it, and the journal of Python state.

    Ctrl-C can cut any method short, and the block can end on any thread. So `abort` undoes any
    part of the others, and may be repeated.
    """

    def __init__(self, owner: "budget") -> None:
        self.owner = weakref.ref(owner)
        self.group = owner._group
        self.modes = (DispatchMode(), FunctionMode(owner._draws_as_torch))  # type: ignore[no-untyped-call]
        self.has_peers = self.modes[0].has_peers = self.group is not None
        self.compiler = _inductor.Compiler() if owner._compiles and _inductor.works() else None
        self.engine = _C.Engine(owner._options, Hooks(self.modes[0]))
        if self.compiler is not None:
            self.engine.set_compiler(self.compiler.compile)
        self.journal = _journal.Journal()
        self.wrappers = Wrappers(Team(self.engine, self.group, find_site(Hooks.is_library)))
        self.has_started = self.has_left = False
        self.has_failed = False

    def start(self) -> None:
        _modes.sweep()
        _thread.session = self
        _wrappers.stop_compiling(self)
        patches.install(self, _current_wrappers)
        self.modes[0].journal = self.journal
        for mode in self.modes:
            mode.engine, mode.wrappers = self.engine, self.wrappers
        _modes.push(self.modes)
        self.has_started = True

    def disconnect(self) -> None:
        self.modes[0].journal = None
        for mode in self.modes:
            mode.engine = mode.wrappers = None

    def leave(self) -> None:
        self.disconnect()
        if _thread.session is self:
            _thread.session = None
        _modes.sweep()
        self.wrappers.close()
        patches.remove(self)
        _wrappers.resume_compiling(self)
        self.has_left = True

    def finish(self, rehearsal: bool) -> _C.Report:
        for tensor in self.journal.state():
            _keep_parts(self.engine, tensor)
        try:
            report = self.engine.finish(rehearsal)
        except BaseException as error:
            # The engine adds this to its own errors, and cannot to one such as Ctrl-C.
            if self.engine.is_partly_applied() and "partly applied" not in str(error):
                error.add_note("wholebatch: with atomic=False, this step was partly applied.")
            raise
        self.wrappers.note_success()
        return report

    def raise_lost_refusal(self, error: BaseException | None) -> None:
        """Code that catches a BudgetError often fails later, for want of what was refused."""
        may_hide_one = isinstance(error, Exception) and not isinstance(error, BudgetError)
        if may_hide_one and (refusal := self.engine.refusal()) is not None:
            raise refusal

    def abort(self, error: BaseException | None) -> None:
        """Ends the block unless it has ended well."""
        if not self.has_left:
            self.leave()
        if self.compiler is not None:
            self.compiler.close()
        self.has_failed |= self.engine.is_open()
        if self.has_failed:
            try:
                self.journal.undo()
                self.wrappers.undo()
            finally:
                self.engine.abort(error)
            self.journal.remove_dead_members()
            if (group := self.wrappers.team.group) is not None and error is not None:
                error.add_note(f"wholebatch: this was raised on rank {group.rank()}.")


def _keep_parts(engine: _C.Engine, tensor: Any) -> None:
    """A subclass such as DTensor has its data in other tensors."""
    engine.keep(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        for part in _trees.tensors(
            [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        ):
            _keep_parts(engine, part)


class _Thread(threading.local):
    #: Another thread may have ended it.
    session: _Session | None = None


_thread = _Thread()


def _open_session() -> _Session | None:
    session = _thread.session
    return None if session is None or session.modes[0].engine is None else session


def _current_engine() -> _C.Engine | None:
    block = _open_session() or active_mode()
    return None if block is None else block.engine


def _current_journal() -> _journal.Journal | None:
    block = _open_session() or active_mode()
    return None if block is None else block.journal


def _current_wrappers() -> Wrappers | None:
    block = _open_session() or active_mode()
    return None if block is None else block.wrappers


def _spans_processes() -> bool:
    return (session := _open_session()) is not None and session.group is not None


def _before_fork() -> None:
    if (session := _open_session()) is not None:
        session.engine.settle_constants()


def _after_fork_in_child() -> None:
    if (session := _open_session()) is not None:
        session.disconnect()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def _guarded_by(clean_up: Callable[[Any, BaseException], None]) -> Callable[[Method], Method]:
    """If the method raises, `clean_up` runs to its end, wherever and however often Ctrl-C comes."""

    def guard(method: Method) -> Method:
        return cast(Method, functools.update_wrapper(_C.GuardedMethod(method, clean_up), method))

    return guard


_parsed = functools.lru_cache(_C.Amount.parse)


def _amount(memory: object) -> _C.Amount:
    amount = checked_memory(memory)
    if amount is None:
        return _C.Amount()
    return _parsed(amount) if isinstance(amount, str) else _C.Amount.of_bytes(amount)


def _spill_place(spill: object) -> bytes | None:
    if spill is not None and not isinstance(spill, str | os.PathLike):
        raise TypeError(f'wholebatch: spill must be a folder, "host" or None, not {spill!r}.')
    return None if spill is None else os.fsencode(spill)


def _draws_as_torch(random: object) -> bool:
    if random not in ("counter", "torch"):
        raise ValueError(f'wholebatch: random must be "counter" or "torch", not {random!r}.')
    return random == "torch"


class budget:
    """A block that runs one full-batch step inside a memory budget, with the full-batch result.

    The body runs once and sees full-batch shapes. The work is done when the block ends. If it
    raises, gradients, buffers, parameters and optimizer state are as they were at entry.

    Args:
        memory: How far memory on the computing device may grow: bytes, text such as "2GiB", or a
            share of what is free, such as "80%". None takes what is safely free.
        micro_batch: The most rows of a micro-batch.
        spill: A folder for values that do not fit, or "host" for pinned memory beside a GPU.
        strict: Raise where an operator would take a split tensor whole for want of a rule.
        random: "counter" draws for one micro-batch at a time. "torch" draws the very numbers of
            plain PyTorch, at the cost of holding each draw whole.
        batch_across: A process group, whose processes all run this block. `split` then takes each
            one's own rows and returns the batch of them all. See docs/processes.md.
        enabled: False runs the body as plain PyTorch.
        atomic: False gives up "all or nothing" for memory. Gradients are added in place, and an
            optimizer in the block updates each layer as soon as its gradient is final.
        compile: Have PyTorch's Inductor compile the elementwise work of micro-batches. The first
            step at each shape takes longer.

    >>> import torch, wholebatch as wb
    >>> model, x, y = torch.nn.Linear(8, 3), torch.randn(100, 8), torch.randint(3, (100,))
    >>> with wb.budget("64MiB", micro_batch=32) as run:
    ...     x, y = wb.split((x, y))
    ...     torch.nn.functional.cross_entropy(model(x), y).backward()
    >>> run.report.sweeps[-1].micro_batch
    32
    """

    def __init__(
        self,
        memory: Memory = None,
        *,
        micro_batch: int | None = None,
        spill: str | os.PathLike[str] | None = None,
        strict: bool = False,
        random: Literal["counter", "torch"] = "counter",
        batch_across: "ProcessGroup | None" = None,
        enabled: bool = True,
        atomic: bool = True,
        compile: bool = False,
    ) -> None:
        # The options do not own the group.
        self._group = None if batch_across is None else checked_group(batch_across, "batch_across")
        if self._group is not None and not enabled and self._group.size() > 1:
            warnings.warn(
                "wholebatch: with enabled=False, batch_across joins nothing, so each process gets "
                "the gradients of its own rows.",
                stacklevel=2,
            )
        with announcing(self._group if enabled else None):
            self._draws_as_torch = _draws_as_torch(random)
            self._options = _C.Options(
                _amount(memory),
                checked_micro_batch(micro_batch),
                _spill_place(spill),
                bool(strict),
                self._draws_as_torch,
                self._group,
                bool(atomic),
            )
        self._enabled, self._compiles = bool(enabled), bool(compile)
        self._session: _Session | None = None
        self._report: Report | _C.Report | None = None

    @property
    def report(self) -> Report | None:
        """What the block did. None until it has ended well, and with `enabled=False`."""
        if isinstance(self._report, _C.Report):  # Most steps never ask.
            self._report = report_of(self._report.to_json(), self._report.to_table())
        return self._report

    def _close(self, error: BaseException | None) -> None:
        if self._session is not None:
            self._session.abort(error)
            self._session = None

    def _undo_entry(self, error: BaseException) -> None:
        was_open = self._session is not None and self._session.has_started
        if not (was_open and isinstance(error, RuntimeError)):  # That refuses to nest it.
            self._close(error)

    @_guarded_by(_undo_entry)
    def __enter__(self) -> Self:
        if not self._enabled:
            return self
        if (outer := _open_session()) is not None and outer.owner() is None:
            outer.abort(None)  # It was dropped while open, so nothing else can end it.
        if _open_session() is not None or self._session is not None:
            raise RuntimeError(
                "wholebatch: budget blocks cannot be nested, and one is already open. Remove the "
                "inner budget or wrap: the outer block covers its work."
            )
        _journal.install_hooks(_current_journal, _current_engine)
        self._report = None
        with announcing(self._group):
            self._session = _Session(self)
        self._session.start()
        return self

    @_guarded_by(_close)
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (session := self._session) is None:
            return
        session.leave()
        if kind is None:
            self._report = session.finish(self._options.rehearsal)
        else:
            session.raise_lost_refusal(error)
        self._close(error)


def split_together(trees: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    """Splits each named (tree, dim) as part of one batch, and returns the trees by name."""
    batch = {name: tree for name, (tree, _) in trees.items()}
    block = _open_session() or active_mode()
    if block is None or (engine := block.engine) is None:
        return batch
    found = [
        leaf for name, (tree, dim) in trees.items() for leaf in _trees.batched(tree, dim, name)
    ]
    leaves = [leaf for leaf in found if isinstance(leaf, _trees.Batched)]
    # Across processes, a sparse tensor that is passed over would go on with its own rows alone.
    is_alone = not block.has_peers
    leaves = [leaf for leaf in leaves if _trees.is_dense(leaf.tensor) or not is_alone]
    rows = _trees.rows_of(leaves)
    for leaf in leaves:
        _wrappers.check_splittable(leaf.tensor, leaf.path)
    holders = [leaf for leaf in found if isinstance(leaf, _trees.Holder)]
    if is_alone:
        leaves += _objects.batched_in(holders, rows)
    elif packed := [path for path, leaf, _ in holders if isinstance(leaf, PackedSequence)]:
        raise ValueError(
            f"wholebatch.split: {packed[0]} is packed, so batch_across cannot join its rows. Split "
            "the padded sequences and their lengths, and pack them in the block."
        )
    results = zip(leaves, engine.split(leaves), strict=True)
    if joined := {leaf.path: result for leaf, result in results if result is not leaf.tensor}:
        for leaf in leaves:
            if (
                leaf.path in joined
                and joined[leaf.path].requires_grad
                and has_gradient_hooks(leaf.tensor)
            ):
                raise ValueError(
                    f"wholebatch.split: {leaf.path} has gradient hooks, which batch_across would "
                    "never call. Register them on what split returns."
                )
        batch = {name: _trees.replaced(tree, name, joined) for name, tree in batch.items()}
    return batch


def _splits_alone(tensor: Any, dim: object) -> bool:
    """Splits a tensor if that is simple, as it mostly is, in a fraction of the time for a tree."""
    session = _open_session() if type(tensor) is torch.Tensor else None
    if session is None or session.has_peers or type(dim) is not int:
        return False
    with torch._C.DisableTorchFunction():
        if not (_trees.is_dense(tensor) and 0 <= dim < tensor.dim()):
            return False
    _wrappers.check_splittable(tensor, "batch")
    session.engine.split([("batch", tensor, dim)])
    return True


def split(tree: Tree, dim: Any = 0) -> Tree:
    """Marks the batch axis of the tensors in a tensor, tuple, list, mapping or dataclass.

    Returns its argument: the mark is on the memory, so it holds for every view of it. In any other
    object it marks the tensors that have the batch's rows, and in a graph of PyTorch Geometric the
    nodes and the edges. Sparse and 0-d tensors are passed over. Outside a block it does nothing.

    With `batch_across`, takes this process's rows, which may be none, and returns a new tree of the
    same types that holds the rows of all processes, in rank order. Compute from that. Other objects
    are then passed over, and sparse tensors are refused.

    Args:
        tree: The batch. Its tensors must have the same number of rows.
        dim: The batch axis, or a tree of them like `tree`, with None for what has no batch.

    >>> import torch, wholebatch as wb
    >>> batch = {"tokens": torch.ones(20, 6), "labels": torch.ones(6), "table": torch.ones(9)}
    >>> with wb.budget(micro_batch=2):
    ...     batch = wb.split(batch, dim={"tokens": 1, "labels": 0, "table": None})
    ...     total = (batch["tokens"] * batch["labels"]).sum()
    >>> total
    tensor(120.)
    """
    if _splits_alone(tree, dim):
        return tree
    batch: Tree = split_together({"batch": (tree, dim)})["batch"]
    return batch


def keep(tree: Tree, device: torch.device | str | None = None) -> Tree:
    """Guarantees that the tensors of a tree, or a module's parameters, exist after the block.

    Returns its argument. With `device`, returns a tree of copies there, which are filled one
    micro-batch at a time. Outside a block it does nothing.

    >>> import torch, wholebatch as wb
    >>> with wb.budget("1MiB"), torch.no_grad():
    ...     outputs = wb.keep(wb.split(torch.ones(50_000, 1)) + 1)
    >>> outputs.sum()
    tensor(100000.)
    """
    if (engine := _current_engine()) is None:
        return tree
    if device is not None:
        tree = _trees.map_tensors(lambda tensor: tensor.to(device), tree)
    for tensor in _trees.tensors(tree):
        _keep_parts(engine, tensor)
    return tree


def empty_cache() -> None:
    """Returns the CPU memory that is held for reuse by later blocks to the operating system.

    >>> import wholebatch as wb
    >>> wb.empty_cache()
    """
    _C.empty_cache()
