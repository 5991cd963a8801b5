"""Control flow. A loop is split along the batch of its body, and keeps its length."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from .._body import Body, Partial, Share, Unsplittable, join
from .._compat import pruned, scan_counts
from .._graph import Call, Origin, Value, has_effects, rule_for
from .._rows import Array, Layout, total_bytes
from .._rule import Combiner, Piece, Place, Rule, Run, factor

#: A scan that needs the whole batch in mid-step is unrolled up to this length, so that sweeps can
#: end inside it. That covers the inner steps of MAML, and a stack of layers with BatchNorm.
_LONGEST_UNROLLED = 32


class _Split(NamedTuple):
    """How a loop or a branch works on a micro-batch."""

    operands: list[Share]
    results: list[Share]
    run: Run
    bodies: Sequence[Body]
    repeats: int = 1
    #: How many of the last results have an element from each step.
    stacks: int = 0


#: From the shares that some operands have, and the rows of the batch.
_Follow = Callable[[Call, list[Share], int], _Split]


def _moved(share: Share, by: int) -> Share:
    """The share of a value with one more leading dimension, or one fewer."""
    if not isinstance(share, Layout):
        return share
    if share.dim + by < 0:
        raise Unsplittable
    return share._replace(dim=share.dim + by)


def _as_used(share: Share, uses: set[Layout | None]) -> Share:
    """Passes a whole operand by micro-batch if the body only ever reads it that way."""
    return next(iter(uses)) if share is None and len(uses) == 1 else share


def _settled(body: Body, shares: list[Share], carried: range) -> list[Share]:
    """One iteration of the search for shares that a carry has both before and after the body."""
    updated = list(shares)
    for output, index in enumerate(carried):
        updated[index] = join(shares[index], body.outputs[output])
    if updated != shares:
        return updated
    return [_as_used(share, uses) for share, uses in zip(shares, body.uses, strict=True)]


def _origins(call: Call, carried: range) -> Iterator[Origin | None]:
    """The value behind each input of a scan's body, if known. See Note [Counting columns]."""
    for index, value in enumerate(call.values):
        node = call.graph.producers.get(value)
        if index < carried.start:
            yield call.graph, value
        elif index < carried.stop or node is None:
            yield None
        else:
            yield node.rule.stacked.get(value - node.results[0])


def _follow_scan(call: Call, seeds: list[Share], rows: int) -> _Split:
    params, (fixed, count) = call.params, scan_counts(call.eqn)
    carried = range(fixed, fixed + count)
    shares = seeds[: carried.stop] + [_moved(share, -1) for share in seeds[carried.stop :]]
    origins = list(_origins(call, carried))
    while True:
        body = Body(params["jaxpr"], shares, rows, call.graph.platform, origins)
        if (updated := _settled(body, shares, carried)) == shares:
            break
        shares = updated
    carry, stacked = shares[carried.start : carried.stop], body.outputs[len(carried) :]

    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        def step(state: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs = body.run(piece, operands[: carried.start] + state + xs, carry + stacked)
            return outputs[: len(carried)], outputs[len(carried) :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        first, xs = operands[carried.start : carried.stop], operands[carried.stop :]
        last, ys = lax.scan(step, first, xs, **options)
        return [*last, *ys]

    operands = shares[: carried.stop] + [_moved(share, 1) for share in shares[carried.stop :]]
    results = carry + [_moved(share, 1) for share in stacked]
    return _Split(operands, results, run, [body], params["length"], len(stacked))


def _follow_while(call: Call, seeds: list[Share], rows: int) -> _Split:
    params, platform = call.params, call.graph.platform
    tested, fixed = params["cond_nconsts"], params["body_nconsts"]
    shares = seeds[tested:]
    while True:
        body = Body(params["body_jaxpr"], shares, rows, platform)
        if (updated := _settled(body, shares, range(fixed, len(shares)))) == shares:
            break
        shares = updated
    test = Body(params["cond_jaxpr"], seeds[:tested] + shares[fixed:], rows, platform)
    # Under vmap the predicate has an element for each row, and the loop runs until all are false.
    if test.outputs != [None] or params["cond_jaxpr"].out_avals[0].shape:
        raise Unsplittable

    def run(piece: Piece, operands: list[Array]) -> Any:
        return lax.while_loop(
            lambda state: test.run(piece, operands[:tested] + state, [None])[0],
            lambda state: body.run(
                piece, operands[tested : tested + fixed] + state, shares[fixed:]
            ),
            operands[tested + fixed :],
        )

    return _Split(seeds[:tested] + shares, shares[fixed:], run, [body])


def _follow_cond(call: Call, seeds: list[Share], rows: int) -> _Split:
    shares = seeds[1:]
    while True:
        bodies = [Body(b, shares, rows, call.graph.platform) for b in call.params["branches"]]
        uses = [set().union(*each) for each in zip(*(body.uses for body in bodies), strict=True)]
        if (updated := list(map(_as_used, shares, uses))) == shares:
            break
        shares = updated
    results = [join(*each) for each in zip(*(body.outputs for body in bodies), strict=True)]

    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        branches = [functools.partial(body.run, piece, wanted=results) for body in bodies]
        return list(lax.switch(operands[0], branches, operands[1:]))

    return _Split([None, *shares], results, run, bodies)


def _seedings(call: Call) -> Iterator[tuple[list[Share], int]]:
    """The batch of the largest operand: in all that have one like it, or else in it alone."""
    batches = [call.graph.batch(value) for value in call.values]
    sizes = [total_bytes(aval) if b else -1 for aval, b in zip(call.operands, batches, strict=True)]
    largest = sizes.index(max(sizes)) if sizes else None
    if largest is None or not (batch := batches[largest]):
        return
    alike: list[Share] = [b if b and b.rows == batch.rows else None for b in batches]
    yield alike, batch.rows
    if sum(map(bool, alike)) > 1:
        yield [batch if index == largest else None for index in range(len(batches))], batch.rows


def _rule(call: Call, follow: _Follow) -> Rule | None:
    for seeds, rows in () if has_effects(call.eqn) else _seedings(call):
        try:
            split = follow(call, seeds, rows)
        except Unsplittable:
            continue
        operands, results = (
            [Place(s.dim, s.inner) if isinstance(s, Layout) else None for s in shares]
            for shares in (split.operands, split.results)
        )
        once = [index for index, share in enumerate(split.operands) if share is Partial.SUM]
        stacked = range(len(results) - split.stacks, len(results))
        return Rule(
            [factor(rows, operands, results, split.run, once)],
            [Combiner.SAME if share is None else Combiner.SUM for share in split.results],
            flops=split.repeats * max(body.flops() for body in split.bodies),
            workspace=max(body.peak_bytes() for body in split.bodies),
            stacked={index: split.bodies[0].origin(index) for index in stacked},
        )
    return None


def _pruned(call: Call, used: list[bool]) -> Call | None:
    """The call with only these results, and what they need."""
    read, eqn = pruned(call.eqn, used)
    values = [value for value, is_read in zip(call.values, read, strict=True) if is_read]
    return None if eqn is None else dataclasses.replace(call, eqn=eqn, values=values)


def _apart(call: Call, rule: Rule, follow: _Follow) -> Rule | list[Value]:
    """Computes the results that do not depend on the batch in a call of their own.

    A backward scan reads such results of the forward one. If they came out of a sweep, the two
    scans could not share it.
    """
    same = [combiner is Combiner.SAME for combiner in rule.combiners]
    if all(same) or not any(same):
        return rule
    whole, rest = _pruned(call, same), _pruned(call, [not each for each in same])
    if whole is None or rest is None or any(map(call.graph.batch, whole.values)):
        return rule
    if (rest_rule := _rule(rest, follow)) is None:
        return rule
    values: dict[Any, Value] = {}
    for part, its_rule in ((rest, rest_rule), (whole, Rule())):
        values.update(zip(part.eqn.outvars, call.graph.add_node(part, its_rule), strict=True))
    return [values[var] for var in call.eqn.outvars]


def _only_adds(jaxpr: Any, before: Any, after: Any) -> bool:
    """Whether a body adds to a carry, and does nothing else with it."""
    while True:
        readers = [eqn for eqn in jaxpr.eqns for var in eqn.invars if var is before]
        returns = sum(var is before for var in jaxpr.outvars)
        if before is after:
            return not readers and returns == 1
        if returns or len(readers) != 1 or readers[0].primitive.name not in ("add", "add_any"):
            return False
        before = readers[0].outvars[0]


def _along_length(call: Call) -> Rule:
    """For a scan over the rows themselves, as in `lax.map`, whose carries are only sums."""
    jaxpr, (fixed, carried) = call.params["jaxpr"].jaxpr, scan_counts(call.eqn)
    carries = zip(jaxpr.invars[fixed : fixed + carried], jaxpr.outvars, strict=False)
    if not all(_only_adds(jaxpr, before, after) for before, after in carries):
        return Rule()
    along = factor(
        call.params["length"],
        [None if index < fixed + carried else 0 for index in range(len(call.operands))],
        [None if index < carried else 0 for index in range(len(call.results))],
        lambda piece, operands: piece.bind(
            operands, length=piece.shrink(piece.eqn.params["length"])
        ),
        once=range(fixed, fixed + carried),
    )
    return Rule([along], [Combiner.SUM] * len(call.results))


def _unrolled(call: Call) -> list[Value]:
    graph, (fixed, carried) = call.graph, scan_counts(call.eqn)

    def element(stacked: Value, index: int) -> Value:
        if stacked in graph.stacks:
            return graph.stacks[stacked][index]
        take = functools.partial(lax.index_in_dim, index=index, keepdims=False)
        return graph.add_function(take, [stacked], call.site)[0]

    def stack(parts: list[Value]) -> Value:
        (stacked,) = graph.add_function(lambda *arrays: jnp.stack(arrays), parts, call.site)
        graph.stacks[stacked] = parts
        return stacked

    carry, ys = list(call.values[fixed : fixed + carried]), {}
    for index in sorted(range(call.params["length"]), reverse=call.params["reverse"]):
        xs = [element(stacked, index) for stacked in call.values[fixed + carried :]]
        outputs = graph.add_jaxpr(
            call.params["jaxpr"], [*call.values[:fixed], *carry, *xs], call.site
        )
        carry, ys[index] = outputs[:carried], outputs[carried:]
    return carry + [stack(list(parts)) for parts in zip(*map(ys.get, sorted(ys)), strict=True)]


@rule_for("scan")
def _scan(call: Call) -> Rule | list[Value]:
    batches = [call.graph.batch(value) for value in call.values]
    first_stacked = sum(scan_counts(call.eqn))
    if not any(batches) or any(batch and batch.dim == 0 for batch in batches[first_stacked:]):
        return _along_length(call)
    if rule := _rule(call, _follow_scan):
        return _apart(call, rule, _follow_scan)
    return _unrolled(call) if 0 < call.params["length"] <= _LONGEST_UNROLLED else Rule()


@rule_for("while")
def _while(call: Call) -> Rule:
    return _rule(call, _follow_while) or Rule()


@rule_for("cond")
def _cond(call: Call) -> Rule | list[Value]:
    if choices := call.params.get("branches_platforms"):
        # Lowering knows a GPU by its maker, which its device does not say.
        names = {"gpu": {"cuda", "rocm"}}.get(call.graph.platform, {call.graph.platform})
        for branch, platforms in zip(call.params["branches"], choices, strict=True):
            if platforms is None or names <= set(platforms):
                return call.graph.add_jaxpr(branch, call.values[1:], call.site)
            if names & set(platforms):
                break
        return Rule()
    rule = _rule(call, _follow_cond)
    return Rule() if rule is None else _apart(call, rule, _follow_cond)
