"""What a rule is made of. See src/ir/rule.h: a rule describes a primitive and decides nothing."""

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from ._rows import Array, Aval, Layout, Rows, only_once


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


class Slice(NamedTuple):
    """The micro-batch of an equation that one sweep is at."""

    cut: Cut
    rows: Rows


class Level(NamedTuple):
    """A slice, with what its cut means for the piece that the slices around it have left."""

    factor: Factor
    cut: Cut
    rows: Rows
    #: That of the first result, if it contains the factor.
    layout: Layout | None


@dataclass(frozen=True)
class Piece:
    """One micro-batch of one equation. Nested sweeps give it a level each, from the outermost.

    Each level's `run` in turn changes the operands or the parameters, and hands them to `bind`.
    Or else it computes the results for all levels.
    """

    eqn: JaxprEqn
    levels: Sequence[Level]
    #: The level whose turn it is.
    depth: int = 0

    def run(self, operands: Sequence[Array]) -> list[Array]:
        if self.depth == len(self.levels):
            return bind(self.eqn, operands)
        run = self.levels[self.depth].factor.run
        return list(run(self, list(operands))) if run else self.bind(operands)

    def bind(self, operands: Sequence[Array], **changes: Any) -> list[Array]:
        eqn = self.eqn.replace(params=self.eqn.params | changes) if changes else self.eqn
        return replace(self, eqn=eqn, depth=self.depth + 1).run(operands)

    def shrink(self, size: int) -> int:
        """A size that is a multiple of the factor's, scaled down to this level's micro-batch."""
        level = self.levels[self.depth]
        return int(size) // level.cut.rows * level.rows.size

    def shrink_at(self, sizes: Sequence[int], dim: int) -> tuple[int, ...]:
        return (*sizes[:dim], self.shrink(sizes[dim]), *sizes[dim + 1 :])

    @property
    def dim(self) -> int:
        """Where the first result has this level's factor."""
        layout = self.levels[self.depth].layout
        assert layout is not None
        return layout.dim

    @property
    def whole(self) -> Aval:
        """The type of the first result, were nothing cut."""
        return self.eqn.outvars[0].aval

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result, under all levels."""
        shape = tuple(self.whole.shape)
        for level in self.levels:
            shape = level.layout.piece(shape, level.rows.size) if level.layout else shape
        return shape

    def cuts(self, dim: int) -> bool:
        """Whether a level cuts this dimension of the first result."""
        return any(level.layout and level.layout.dim == dim for level in self.levels)

    def positions(self, dim: int) -> Array:
        """Where the elements of the first result lie along a dimension of the whole one."""
        size = self.shape[dim]
        index = lax.iota(np.uint32, size)
        for _, _, rows, layout in reversed(self.levels):
            if layout and layout.dim == dim:
                run, stride = (np.uint32(n * layout.inner) for n in (rows.size, layout.rows))
                if run < size:
                    index = lax.div(index, run) * stride + lax.rem(index, run)
                index += lax.convert_element_type(rows.start, np.uint32) * np.uint32(layout.inner)
                size = size // rows.size * layout.rows
        return index

    def only_once(self, term: Array) -> Array:
        """A whole term of a sum over the factors of all levels."""
        for level in self.levels:
            term = only_once(term, level.rows)
        return term
