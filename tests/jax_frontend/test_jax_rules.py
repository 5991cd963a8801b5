"""Checks each factor of each of JAX's rules: split, run, combine, and compare with the whole."""

import functools
import gc
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import hijax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive, jaxpr_as_fun, primitives
from jax.extend.random import threefry2x32_p

from jax_support import as_numbers, assert_same, integers, normal, quick, x64  # noqa: F401
from wholebatch.jax import _graph, _rows, _rule
from wholebatch.jax._rules.random import _high_word, counters

pytestmark = pytest.mark.usefixtures("x64")

X, Y = normal(6, 4), normal(6, 4, seed=1)
CUBE, SQUARES = normal(6, 4, 3), normal(4, 3, 3) + 3 * np.eye(3)
V, W = np.linspace(0.15, 0.9, 3), np.array([0.4, 0.2, 0.7])
N, M = np.array([5, -3, 12]), np.array([2, 1, 3])
IMAGES = normal(4, 6, 5, 5)
KEY_DATA = integers(2**31, 4, 2).astype(np.uint32)

UNARY = """abs acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma erf
    erf_inv erfc exp exp2 expm1 floor is_finite lgamma log log1p logistic neg round rsqrt sign sin
    sinh sqrt square tan tanh"""
BINARY = """add atan2 div eq ge gt igamma igamma_grad_a igammac le lt max min mul ne nextafter pow
    rem sub"""
BITWISE = """bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic
    shift_right_logical mulhi"""
#: Functions of `lax` that JAX 0.10 lacks. Each has a primitive of its name.
NEWER_UNARY = "acospi asinpi atanpi cospi exp2m1 log2 log2p1 one_minus_square sinpi tanpi"
NEWER_TERNARY = "fma fmuladd"
#: The primitives that only some of the supported releases have.
NOT_IN_ALL = {
    *f"{NEWER_UNARY} {NEWER_TERNARY} atan2pi polynomial".split(),
    *("closed_call", "mulhi", "random_gamma_grad", "random_poisson", "stack", "unstack"),
}


def each(names, *args):
    return [getattr(lax, name)(*args) for name in names.split()]


def present(names):
    return " ".join(name for name in names.split() if hasattr(lax, name))


def vjp(fn, *args):
    result, pull_back = jax.vjp(fn, *args)
    return pull_back(jnp.sin(result))


def on_one_device():
    with jax.ensure_compile_time_eval():
        return jnp.zeros(()).sharding


def keys(data):
    return jax.random.wrap_key_data(data)


def conv(lhs, rhs, **groups):
    return lax.conv_general_dilated(lhs, rhs, (2, 1), "SAME", **groups)


def pool(x, init, op):
    return lax.reduce_window(x, init, op, (1, 1, 2, 3), (1, 1, 2, 1), [(0, 0), (0, 1)] * 2)


def scatters(x, index, updates, **options):
    names = ("add", "subtract", "multiply", "max", "min")
    return [getattr(x.at[index], name)(updates, **options) for name in names]


def recurrent(w, h, xs):
    def cell(carry, x):
        h, t = carry
        return (jnp.tanh(h @ w + x * t), t + 1), h.T

    (h, _), ys = lax.scan(cell, (h, 1.0), xs, reverse=True)
    return h.sum() + ys.sum(0)


ROWS = np.arange(6)
#: Each is a function and its arguments. All the equations behind it are checked.
CASES = {
    "unary": (
        lambda v: [*each(UNARY, v), lax.acosh(v + 1), v**3, lax.reduce_precision(v, 5, 4)],
        V,
    ),
    "binary": (lambda v, w: [*each(BINARY, v, w), lax.clamp(0.3, v, w)], V, W),
    "special": (
        lambda v, w: [lax.betainc(v, w, v), lax.polygamma(1.0, v), lax.zeta(v + 2, w)],
        V,
        W,
    ),
    "bitwise": (
        lambda n, m: [*each(present(BITWISE), n, m), *each("bitwise_not clz population_count", n)],
        N,
        M,
    ),
    "total order": (
        lambda v, w: [getattr(primitives, f"{n}_to_p").bind(v, w) for n in ("eq", "le", "lt")],
        V,
        W,
    ),
    "complex": (lambda v, w: each("real imag conj", lax.complex(v, w)), V, W),
    "broadcasting": (lambda x, y: [x[:1] * y, x[:, :1] + y[:1], jnp.where(x > 0, y, 2.0)], X, Y),
    "identities": (
        lambda x: [
            primitives.stop_gradient_p.bind(x),
            primitives.name_p.bind(x, name="x"),
            primitives.copy_p.bind(x),
            lax.optimization_barrier(x),
            lax.optimization_barrier((x, x.T)),
            set_xla_metadata(x + 1, note="x"),
            lax.with_sharding_constraint(x, on_one_device()),
            vjp(lambda x: x * x, x),
        ],
        X,
    ),
    "casts": (
        lambda x: [
            x.astype(np.float32),
            lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint16), float),
        ],
        X,
    ),
    "shapes": (
        lambda c: [
            c.reshape(24, 3),
            c.reshape(3, 8, 3),
            c.reshape(4, 18),
            lax.reshape(c, (4, 18), (1, 0, 2)),
        ],
        CUBE,
    ),
    "orders": (
        lambda c: [
            c.transpose(2, 0, 1),
            c[:, None].squeeze(1),
            lax.rev(c, [1]),
            lax.broadcast_in_dim(c[:1], (2, 5, 4, 3), (0, 2, 3)),
        ],
        CUBE,
    ),
    "joins": (
        lambda x, y: [
            jnp.concatenate([x, y, x[:3]]),
            jnp.stack([x, y], 1),
            jnp.unstack(x, axis=1),
            lax.tile(x, (2, 3)),
        ],
        X,
        Y,
    ),
    "cuts": (
        lambda x: [
            lax.split(x, [2, 4]),
            lax.slice(x, (3, 0), (6, 2)),
            lax.slice(x, (1, 1), (6, 3), (2, 1)),
            lax.slice(x, (0, 2), (5, 4), (2, 2)),
        ],
        X,
    ),
    "pads": (
        lambda x: [
            lax.pad(x, 7.0, c)
            for c in ([(3, 6, 0), (-2, 4, 0)], [(1, 1, 2), (0, 0, 0)], [(1, 0, 0), (1, 1, 1)])
        ],
        X,
    ),
    "iota": (lambda: [lax.broadcasted_iota(dtype, (6, 4), 0) for dtype in (float, np.int8)],),
    "reductions": (
        lambda c: [getattr(lax, f"reduce_{n}")(c, (0, 2)) for n in ("sum", "prod", "max", "min")],
        CUBE,
    ),
    "logic": (
        lambda n: [
            getattr(lax, f"reduce_{op}")(a, (0,)) for op in ("and", "or", "xor") for a in (n, n > 3)
        ],
        integers(8, 3, 2),
    ),
    "searches": (
        lambda c: [
            c.argmax(1),
            c.argmin(0),
            lax.top_k(c, 2, axis=1),
            lax.sort((c, -c), 1),
            lax.reduce(c, 0.0, lambda a, b: a + b, [1]),
        ],
        CUBE,
    ),
    "running": (lambda x: each("cumsum cumprod cummax cummin cumlogsumexp", x, 1), X),
    "fft": (lambda c: [jnp.fft.irfft(jnp.fft.rfft(c)), jnp.fft.fft2(c)], CUBE),
    "windows": (
        lambda x: [
            pool(x, 0.0, lax.add),
            pool(x, np.inf, lax.min),
            pool(x, 1.0, lax.mul),
            vjp(lambda x: pool(x, -np.inf, lax.max), x),
        ],
        IMAGES,
    ),
    "window tangents": (
        lambda x: jax.jvp(lambda x: pool(x, -np.inf, lax.max), [x], [-x]),
        IMAGES.astype(np.float32),
    ),
    "products": (
        lambda a, b: lax.dot_general(a, b, (((3, 0), (0, 2)), ((1,), (3,)))),
        normal(2, 3, 4, 3),
        normal(3, 5, 2, 3),
    ),
    "convolution": (lambda x, k: vjp(conv, x, k), IMAGES[:3, :2], normal(3, 2, 2, 2)),
    "feature groups": (
        lambda x, k: vjp(functools.partial(conv, feature_group_count=3), x, k),
        IMAGES[:2],
        normal(6, 2, 2, 2),
    ),
    "channels last": (
        lambda x, k: conv(x, k, dimension_numbers=("NHWC", "HWIO", "NHWC"), batch_group_count=2),
        IMAGES[..., :2],
        normal(2, 2, 2, 4),
    ),
    "decompositions": (
        lambda s: [
            lax.linalg.cholesky(s @ s.mT),
            *(getattr(lax.linalg, n)(s) for n in ("eig", "eigh", "qr", "svd")),
        ],
        SQUARES,
    ),
    "solves": (
        lambda s, b: [
            lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(s)[1], 3),
            lax.linalg.triangular_solve(s, b, left_side=True),
            lax.linalg.triangular_solve(s, b, transpose_a=True),
            lax.linalg.tridiagonal_solve(b[:, 0], b[:, 1] + 9, b[:, 2], b),
        ],
        SQUARES,
        normal(4, 3, 3, seed=1),
    ),
    "lookups": (
        lambda x, i: [vjp(lambda x: x[i], x), jnp.take(x, i * 2, axis=1, fill_value=3.0)],
        X,
        integers(4, 3, 2),
    ),
    "along an axis": (
        lambda x, i: vjp(lambda x: jnp.take_along_axis(x, i, 1), x),
        X,
        integers(4, 6, 2),
    ),
    "counted rows": (
        lambda x, i: [
            vjp(lambda x: x[jnp.arange(6), i], x),
            x.at[ROWS, i].set(1.0),
            x[ROWS[::-1], i],
        ],
        X,
        integers(4, 6),
    ),
    "counted twice": (
        lambda c, i: [vjp(jnp.diagonal, c[:4]), c[ROWS[:, None], np.arange(4), i]],
        CUBE,
        integers(3, 6, 4),
    ),
    "scatters": (
        lambda x, i, u: scatters(x, i, u, mode="drop"),
        X[:3, :2],
        np.array([1, 0, 1, 7, 2]),
        normal(5, 2),
    ),
    "dynamic slices": (
        lambda c, i: [
            lax.dynamic_slice(c, (i, i, i), (6, 2, 3)),
            lax.dynamic_update_slice(c, -c[:, :2], (i, i, i)),
        ],
        CUBE,
        1,
    ),
    "keys": (
        lambda data: [
            jax.vmap(lambda k: jax.random.split(jax.random.clone(k)))(keys(data)),
            jax.random.key_data(jax.vmap(jax.random.fold_in)(keys(data), data[:, 0])),
            jax.vmap(jax.random.key)(data[:, 0]),
            threefry2x32_p.bind(data[0, 0], data[0, 1], data[:, 0], data[:, 1]),
        ],
        KEY_DATA[:3],
    ),
    "draws": (
        lambda data: [
            jax.random.bits(keys(data[0]), (6, 3), t) for t in (np.uint8, np.uint32, np.uint64)
        ],
        KEY_DATA,
    ),
    "draws for each key": (
        lambda data: jax.vmap(lambda k: jax.random.bits(k, (3, 2)))(keys(data)),
        KEY_DATA[:3],
    ),
    "gamma": (
        lambda data, x: jax.vmap(jax.random.gamma)(keys(data), x**2),
        KEY_DATA[:3],
        X[:3, :2],
    ),
    "gamma's gradient": (
        lambda data, v: vjp(lambda v: jax.random.gamma(keys(data), v), v),
        KEY_DATA[0],
        V,
    ),
    "another generator": (
        lambda seeds: jax.vmap(
            lambda seed: jax.random.bits(
                jax.random.split(jax.random.key(seed, impl="unsafe_rbg"))[1], [2]
            )
        )(seeds),
        M,
    ),
}
#: The batch axis of each argument, which the rules of control flow follow.
LOOPS = {
    "scan": (
        lambda *a: vjp(recurrent, *a),
        (None, 0, 1),
        normal(3, 3),
        normal(6, 3),
        normal(2, 6, 3),
    ),
    "map": (
        lambda w, x: vjp(lambda w: lax.map(lambda row: jnp.tanh(row @ w), x), w),
        (None, 0),
        Y.T,
        X,
    ),
    "while": (
        lambda x: lax.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(c[1]), c[2] + c[1].mean()), (0, x, 5.0)
        ),
        (0,),
        X,
    ),
    "cond": (
        lambda x, n: [
            lax.switch(n + i, [lambda: (x.sum(), x.T), lambda: (2.0, jnp.ones((4, 6)))])
            for i in range(2)
        ],
        (0, None),
        X,
        0,
    ),
}


def collectives(x):
    return [
        [getattr(lax, name)(x, "d") for name in ("psum", "pmax", "pmin")],
        lax.ppermute(x, "d", [(0, 1), (1, 0)]),
        [lax.all_gather(x, "d", axis=1, tiled=tiled) for tiled in (False, True)],
        lax.all_gather(x, "d", to="invarying"),
        lax.psum_scatter(x, "d", tiled=True),
        lax.psum_scatter(x[:, :2], "d", scatter_dimension=1),
        lax.all_to_all(x[..., None] * jnp.arange(3.0), "d", 0, 1, tiled=True),
    ]


class Doubled(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return x + x


def evaluated(fn, x):
    """Through the primitive that JAX's own loops call their bodies with."""
    name = "jaxpr" if jax.__version_info__ < (0, 11, 1) else "call_jaxpr"
    return all_primitives()["eval_jaxpr"].bind(x, **{name: jax.make_jaxpr(fn)(x)})


@functools.cache
def all_primitives():
    return {each.name: each for each in gc.get_objects() if issubclass(type(each), Primitive)}


def calls(x, square):
    @jax.custom_jvp
    def halved(x):
        return x / 2

    @jax.custom_vjp
    def doubled(x):
        return 2 * x

    halved.defjvp(lambda primals, tangents: (halved(*primals), 3 * tangents[0]))
    doubled.defvjp(lambda x: (doubled(x), x), lambda x, g: (x * g,), optimize_remat=True)
    return [
        [jax.jit(halved)(x), doubled(x), vjp(doubled, x), vjp(jax.checkpoint(jnp.sin), x)],
        lax.composite(jnp.cos, "my.cos")(x),
        jax.custom_batching.sequential_vmap(jnp.exp)(x),
        jax.custom_derivatives.linear_call(lambda w, v: w * v, lambda w, v: v * w, 2.0, x),
        jnp.linalg.solve(square, x.T[:3]),
        jax.device_put(x),
        Doubled(jax.typeof(x))(x),
        evaluated(jnp.tan, x),
        vjp(
            jax.checkpoint(lambda x: jnp.sin(lax.scan(lambda h, _: (h * x, h), x, length=2)[0])), x
        ),
    ]


def newer(v, w):
    return [
        each(present(NEWER_UNARY), v),
        each(present("atan2pi"), v, w),
        each(present(NEWER_TERNARY), v, w, 2.0),
        each(present("polynomial"), v, [1.0, w, 3.0]),
    ]


def streams(data):
    """One draw that gives several arrays, from one key and from each of some."""

    def draws(key):
        kinds = itertools.product((np.uint8, np.uint32, np.uint64), (2, 4))
        return [jax.random.bits(key, (3,), dtype, num_streams=count) for dtype, count in kinds]

    return draws(keys(data[0])), jax.vmap(lambda k: draws(k)[-1])(keys(data))


CASES["calls"] = calls, X[:3], SQUARES[0]
CASES["newer"] = newer, V, W
if "num_streams" in inspect.signature(jax.random.bits).parameters:
    CASES["streams"] = streams, KEY_DATA[:2]
if "random_poisson" in all_primitives():
    CASES["poisson"] = (
        lambda data, x: jax.vmap(jax.random.poisson)(keys(data), 20 * x**2),
        KEY_DATA[:3],
        X[:3, :2],
    )
COMBINE = {
    "SUM": np.add,
    "PRODUCT": np.multiply,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "SAME": lambda first, rest: first,
}
#: Cases share many equations, such as broadcasts.
CHECKED = set()
PIECES = slice(0, 1), slice(1, None)


def graph_of(closed, axes):
    graph = _graph.Graph("cpu")
    axes = axes or [0 if aval.ndim else None for aval in closed.in_avals]
    inputs = [
        graph.add_input(aval, None if axis is None else _rows.Layout(axis, aval.shape[axis]))
        for aval, axis in zip(closed.in_avals, axes, strict=True)
    ]
    return graph, inputs, graph.add_jaxpr(closed, inputs)


def cuts(node):
    """Each factor as the batch. An even one also has a part outside the batch, or inside it."""
    for index, factor in enumerate(node.rule.factors):
        if factor.size in (4, 6):
            yield _rule.Cut(index, factor.size // 2, inner=1 + (index + node.index) % 2)
        if factor.size != 6:
            yield _rule.Cut(index, factor.size)


def take(array, layout, rows):
    """Some rows of an array or a tracer. This does not rest on the code under test."""
    if layout is None:
        return array
    before, after = array.shape[: layout.dim], array.shape[layout.dim + 1 :]
    unfolded = array.reshape(*before, -1, layout.rows, layout.inner, *after)
    return unfolded[(slice(None),) * (layout.dim + 1) + (rows,)].reshape(*before, -1, *after)


def in_pieces(graph, node, cut, operands):
    for rows in PIECES:
        start, stop, _ = rows.indices(cut.rows)
        taken = [
            take(*pair, rows) for pair in zip(operands, graph.layouts(node, cut)[0], strict=True)
        ]
        yield graph.run(node, [_rule.Slice(cut, _rows.Rows(jnp.int32(start), stop - start))], taken)


def assert_pieces_make(wholes, pieces, graph, node, cut):
    for index, layout in enumerate(graph.layouts(node, cut)[1]):
        whole, parts = as_numbers(wholes[index]), [as_numbers(piece[index]) for piece in pieces]
        if layout is None:
            combiner = node.rule.combiners[index]
            assert_same([COMBINE[combiner.name](*parts), combiner.combine(*parts)], [whole] * 2)
        else:
            assert_same(parts, [take(whole, layout, rows) for rows in PIECES])


def in_terms(node, operands):
    """For each group of operands that is said to be linear, the sum of the results of two terms."""
    for group in node.rule.linear:
        arrays = [*(operands[index] for index in group), node.eqn.outvars[0].aval]
        if all(array.dtype in (np.float64, np.complex128) for array in arrays):
            first = [jnp.cos(a) if i in group else a for i, a in enumerate(operands)]
            second = [a - first[i] if i in group else a for i, a in enumerate(operands)]
            terms = zip(_rule.bind(node.eqn, first), _rule.bind(node.eqn, second), strict=True)
            yield [a + b for a, b in terms]


def check(fn, args, axes=None, run=quick):
    nodes = []

    def evaluate(*arrays):
        closed = jax.make_jaxpr(fn)(*arrays)
        graph, inputs, outputs = graph_of(closed, axes)
        values, results = graph.constants | dict(zip(inputs, arrays, strict=True)), []
        for node in filter(None, graph.nodes):
            operands = [jnp.asarray(values[value]) for value in node.operands]
            wholes = _rule.bind(node.eqn, operands)
            values.update(zip(node.results, wholes, strict=True))
            if (text := str(node.eqn)) not in CHECKED:
                CHECKED.add(text)
                nodes.append((graph, node))
                pieces = [list(in_pieces(graph, node, cut, operands)) for cut in cuts(node)]
                results.append((wholes, pieces, list(in_terms(node, operands))))
        return results, [values[value] for value in outputs], jaxpr_as_fun(closed)(*arrays)

    results, found, wanted = run(evaluate)(*args)
    assert_same(found, wanted)
    for (graph, node), (wholes, by_cut, sums) in zip(nodes, results, strict=True):
        try:
            for cut, pieces in zip(cuts(node), by_cut, strict=True):
                assert_pieces_make(wholes, pieces, graph, node, cut)
            assert_same(sums, [wholes] * len(sums))
        except AssertionError as error:
            error.add_note(f"{node.eqn}\n{node.rule}")
            raise


@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_the_whole_result(name):
    check(CASES[name][0], CASES[name][1:])


@pytest.mark.parametrize("name", LOOPS)
def test_a_rule_of_control_flow_gives_the_whole_result(name):
    fn, axes, *args = LOOPS[name]
    check(fn, args, axes)


def on_two_devices(fn, check_vma=True):
    """Gives `fn` a half of its argument on each device, and returns the second one's results."""

    def on_device(x):
        results = fn(x)
        if check_vma:
            results = jax.tree.map(functools.partial(_rows.varying_like, jax.typeof(x)), results)
        return jax.tree.map(lambda result: result[None], results)

    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P("d")
    return jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_rule_of_a_collective_gives_the_whole_result(check_vma):
    def run(fn):
        mapped = quick(on_two_devices(fn, check_vma))
        return lambda x: jax.tree.map(lambda result: np.asarray(result)[1], mapped(x))

    check(collectives if check_vma else lambda x: lax.psum(x, "d"), [normal(12, 4)], run=run)


def test_every_rule_is_checked(monkeypatch):
    """An entry counts if it gave a factor, or put other equations in its place."""
    used = set()

    def noted(name, entry, call):
        rule = entry(call)
        if isinstance(rule, list) or any(factor.size > 1 for factor in rule.factors):
            used.add(name)
        return rule

    for name, entry in list(_graph.TABLE.items()):
        monkeypatch.setitem(_graph.TABLE, name, functools.partial(noted, name, entry))

    def visit(fn, axes, *args):
        graph_of(jax.make_jaxpr(fn)(*args), axes)

    for fn, *args in CASES.values():
        visit(fn, None, *args)
    for case in LOOPS.values():
        visit(*case)
    for fn, check_vma in ((collectives, True), (lambda x: lax.psum(x, "d"), False)):
        jax.eval_shape(on_two_devices(functools.partial(visit, fn, None), check_vma), normal(12, 4))
    if "closed_call" in used:  # A release that has it traces `eval_jaxpr` as that.
        used.add("eval_jaxpr")
    unused = set(_graph.TABLE) - used
    assert unused <= NOT_IN_ALL and not unused & all_primitives().keys()


def test_the_high_word_of_a_product():
    words = np.array([0, 1, 0xFFFF, 0x10000, 0xFFFFFFFF, *integers(1 << 32, 50)], np.uint64)
    found = _high_word(words.astype(np.uint32)[:, None], words.astype(np.uint32))
    np.testing.assert_array_equal(found, words[:, None] * words >> 32)


@pytest.mark.parametrize("shape", [(9, 3, 1 << 30), (70_001, 5, 65_537)])
def test_the_counters_of_a_draw_go_past_32_bits(shape):
    """The last dimension is the one that is cut, so that a piece is small."""
    with jax.enable_x64(False):
        eqn = jax.make_jaxpr(lambda key: jax.random.bits(key, shape))(jax.random.key(0)).eqns[-1]
        factor, rows = _rule.factor(shape[2], [None], [2]), _rows.Rows(shape[2] - 2, 2)
        cut, layout = _rule.Cut(0, shape[2]), _rows.Layout(2, shape[2])
        piece = _rule.Piece(eqn, [_rule.Level(factor, cut, rows, layout)])
        high, low = (np.asarray(word, np.uint64) for word in quick(lambda: counters(piece, 0))())
    wanted = np.arange(shape[0] * shape[1]).reshape(*shape[:2], 1) * shape[2] + shape[2] + [-2, -1]
    np.testing.assert_array_equal(high << 32 | low, wanted)
