"""What a rule is made of. See src/plan/rule.h: a rule describes a primitive and decides nothing."""

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from ._rows import Array, Aval, Layout, Rows


class Combiner(enum.Enum):
    """How the partial results of micro-batches become the whole result."""

    SUM = enum.auto()
    PRODUCT = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    #: Every micro-batch gives the whole result, as with the counter of a loop.
    SAME = enum.auto()

    def combine(self, total: Array, term: Array) -> Array:
        return term if self is Combiner.SAME else _COMBINE[self](total, term)


_COMBINE: dict[Combiner, Callable[[Array, Array], Array]] = {
    Combiner.SUM: jnp.add,
    Combiner.PRODUCT: jnp.multiply,
    Combiner.MAX: jnp.maximum,
    Combiner.MIN: jnp.minimum,
    Combiner.AND: jnp.bitwise_and,
    Combiner.OR: jnp.bitwise_or,
    Combiner.XOR: jnp.bitwise_xor,
}


class Place(NamedTuple):
    """Where a factor lies in one array: in dimension `dim`, outside `inner` other positions."""

    dim: int
    inner: int = 1


class Cut(NamedTuple):
    """A layout of a rule's factors."""

    factor: int
    rows: int
    inner: int = 1

    def at(self, place: Place | None) -> Layout | None:
        return None if place is None else Layout(place.dim, self.rows, self.inner * place.inner)


#: Computes the results of one micro-batch from its operands.
Run = Callable[["Piece", list[Array]], Sequence[Array]]


@dataclass(frozen=True)
class Factor:
    """An index range along which the work can be cut."""

    size: int
    operands: Sequence[Place | None]
    results: Sequence[Place | None]
    #: None where the primitive takes a micro-batch with its parameters as they are.
    run: Run | None = None
    #: Whole operands that are terms of a summed result, such as what a scatter adds to.
    once: Collection[int] = ()


def factor(
    size: int,
    operands: Sequence[int | Place | None],
    results: Sequence[int | Place | None],
    run: Run | None = None,
    once: Collection[int] = (),
) -> Factor:
    """A factor whose places may be given as plain dimensions."""

    def places(given: Sequence[int | Place | None]) -> list[Place | None]:
        return [p if p is None or isinstance(p, Place) else Place(int(p)) for p in given]

    return Factor(int(size), places(operands), places(results), run, once)


@dataclass
class Rule:
    """The factors of an equation. A dimension that is in no factor must stay whole."""

    factors: list[Factor] = field(default_factory=list)
    #: For each result, where a factor is not in it.
    combiners: Sequence[Combiner] = ()
    #: The sets of operands in which the primitive is jointly linear, so that inside a loop it can
    #: take partial sums for them.
    linear: Sequence[Collection[int]] = ()
    #: Its result is a view of its operand, and is made again wherever it is used.
    is_view: bool = False
    #: Partial sums pass through it and share one accumulator. See Note [Totals].
    merges: bool = False
    #: Its result can be written over an operand of the same size.
    in_place: bool = False
    flops: float = 0
    #: Memory that it takes beside its results, for the full batch.
    workspace: int = 0
    #: For each result that a scan stacks, the graph of its body and the value in it.
    stacked: dict[int, Any] = field(default_factory=dict)


def bind(eqn: JaxprEqn, operands: Sequence[Array], **changes: Any) -> list[Array]:
    """Evaluates an equation, with some of its parameters changed."""
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


@dataclass(frozen=True)
class Piece:
    """One micro-batch of one equation."""

    eqn: JaxprEqn
    factor: Factor
    cut: Cut
    rows: Rows

    def shrink(self, size: int) -> int:
        """A size that is a multiple of the factor's, scaled down to this micro-batch."""
        return int(size) // self.cut.rows * self.rows.size

    def shrink_at(self, sizes: Sequence[int], dim: int) -> tuple[int, ...]:
        return (*sizes[:dim], self.shrink(sizes[dim]), *sizes[dim + 1 :])

    @property
    def layout(self) -> Layout:
        """That of the first result, which must contain the factor."""
        layout = self.cut.at(self.factor.results[0])
        assert layout is not None
        return layout

    @property
    def whole(self) -> Aval:
        """The type of the first result, for the full batch."""
        return self.eqn.outvars[0].aval

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result, for this micro-batch."""
        return self.layout.piece(self.whole.shape, self.rows.size)

    def bind(self, operands: Sequence[Array], **changes: Any) -> list[Array]:
        return bind(self.eqn, operands, **changes)
