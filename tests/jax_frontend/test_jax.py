"""Wrapped JAX steps give what the plain ones do."""

import functools
import importlib
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_support
import wholebatch.jax as wbj
from jax_support import assert_same, compare, integers, mlp, mlp_weights, normal, quick, x64  # noqa: F401
from wholebatch.jax import _device, _graph, _rule
from wholebatch.jax._rules.pointwise import all_but

pytestmark = pytest.mark.usefixtures("x64")

W, X = normal(4, 4), normal(7, 4)


def gradient(loss):
    return jax.value_and_grad(lambda *args: jnp.sin(loss(*args)).mean())


def passes(report):
    return [sweep.micro_batch for sweep in report.sweeps]


def test_a_transformer_counts_its_tokens_and_then_accumulates():
    step, args, in_axes = jax_support.transformer_step(7, 5)
    report = compare(step, *args, in_axes=in_axes)
    assert passes(report) == [3, 3]
    assert report.recompute_ratio == pytest.approx(1, abs=0.01)


def test_a_resnet_has_the_statistics_of_the_whole_batch():
    step, args, in_axes = jax_support.resnet_step(7, 4)
    assert len(compare(step, *args, in_axes=in_axes).sweeps) == 2 * 3 + 1


def test_a_contrastive_loss_has_all_its_negatives():
    step, args, in_axes = jax_support.contrastive_step(7, 16)
    compare(step, *args, in_axes=in_axes)


def test_second_order_maml():
    step, args, in_axes = jax_support.maml_step(7, 8)
    assert [s.rows for s in compare(step, *args, in_axes=in_axes).sweeps] == [7, 7, 10, 7, 7]


def test_maml_over_tasks_with_its_inner_steps_in_a_scan():
    def loss(kernel, x):
        return jnp.tanh(lax.conv(x, kernel, [1], "SAME")).mean() ** 2

    def adapted(kernel, x):
        inner = lambda k, _: (k - jax.grad(loss)(k, x), None)  # noqa: E731
        return loss(lax.scan(inner, kernel, length=2)[0], -x)

    step = gradient(jax.vmap(adapted, (None, 0)))
    assert passes(compare(step, normal(2, 2, 3), normal(5, 3, 2, 4), in_axes=(None, 0))) == [3]


def test_a_loop_that_needs_the_whole_batch_is_unrolled_or_else_reported():
    def stack(length):
        layer = lambda h, w: (jnp.tanh((h - h.mean(0)) @ w), None)  # noqa: E731
        return gradient(lambda w, x: lax.scan(layer, x, jnp.stack([w] * length))[0])

    assert len(compare(stack(2), W, X, in_axes=(None, 0)).sweeps) > 2
    report = compare(stack(33), W / 4, X, in_axes=(None, 0), strict=False)
    assert {op.name for op in report.whole_ops} == {"scan"}


def test_a_recurrent_network_with_lengths_is_one_sweep():
    model, x, lengths = (
        nn.RNN(nn.GRUCell(3, param_dtype=float), return_carry=True),
        normal(7, 40, 2),
        1 + integers(40, 7),
    )
    step = gradient(lambda params, x, lengths: model.apply(params, x, seq_lengths=lengths)[0])
    params = jax_support.random_variables(model, x)
    assert passes(compare(step, params, x, lengths, in_axes=(None, 0, 0))) == [3]


def test_a_scan_may_pick_a_label_from_each_row():
    def loss(w, x, labels):
        def cell(h, label):
            return jnp.tanh(h @ w), jax.nn.log_softmax(h)[jnp.arange(7), label]

        return lax.scan(cell, x, labels)[1]

    assert passes(compare(gradient(loss), W, X, integers(4, 40, 7), in_axes=(None, 0, 1))) == [3]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_scan_over_layers_with_dropout_is_one_sweep(checkpoint):
    def layer(carry, w):
        h, key = carry
        key, mine = jax.random.split(key)
        h = h + jnp.tanh(h @ jnp.exp(w)) * jax.random.bernoulli(mine, 0.5, h.shape)
        return (h, key), jnp.square(h).mean()

    def loss(weights, key, x):
        (h, _), penalties = lax.scan(
            jax.checkpoint(layer) if checkpoint else layer, (x, key), weights
        )
        return jnp.square(h).mean() + penalties.sum()

    args = normal(40, 4, 4) - 5, jax.random.key(0), X
    assert passes(compare(jax.value_and_grad(loss), *args, in_axes=(None, None, 0))) == [3]


def test_a_while_loop_that_draws():
    def step(key, n, x):
        def body(state):
            count, key, x = state
            key, mine = jax.random.split(key)
            return count + 1, key, x + jax.random.uniform(mine, x.shape)

        return lax.while_loop(lambda state: state[0] < n, body, (0, key, x))

    compare(step, jax.random.key(0), np.int32(3), X, in_axes=(None, None, 0))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def tied(w, x):
    for _ in range(3):
        x = jnp.tanh(x @ w) @ w.T
    return x + jnp.square(w).sum()


def two_views(w, x):
    z = jnp.tanh(jnp.concatenate([x, jnp.cos(x)]) @ w)
    return z[:7] * z[7:] - z.max(0)


LOSSES = {
    "nested calls": lambda w, x: jax.checkpoint(jax.jit(lambda h: clipped(jax.nn.relu(h @ w))))(
        x @ w
    ),
    "tied weights": tied,
    "two views": two_views,
    "time outside the batch": lambda w, x: jnp.tanh(x.T.reshape(-1, 1) * w[0]).reshape(4, 7, 4)[-1],
    "a branch": lambda w, x: lax.cond(
        w.sum() > 0, lambda: jnp.tanh(x @ w), lambda: jnp.exp(x * w[0])
    ),
    "a map": lambda w, x: lax.map(lambda row: jnp.tanh(row @ w), x),
    "for each example": lambda w, x: jax.vmap(
        jax.grad(lambda w, row: jnp.tanh(row @ w).sum()), (None, 0)
    )(w, x),
    "segments": lambda w, x: jax.ops.segment_sum(x @ w, (x[:, 0] > 0).astype(int), 2),
    "placed together": lambda w, x: jnp.dot(*jax.device_put((jnp.sin(x), w))),
    "exponents": lambda w, x: jnp.ldexp(*jnp.frexp(x @ w)) + jnp.log2(1 + (x @ w) ** 2),
    "interpolation": lambda w, x: jnp.interp(x @ w, jnp.linspace(-9, 9, 4), w[0]),
    "roots": lambda w, x: lax.custom_root(
        lambda y: y**3 - jnp.exp(x @ w),
        x,
        lambda f, y: jnp.cbrt(y**3 - f(y)),
        lambda g, y: y / g(jnp.ones_like(y)),
    ),
    "a diagonal": lambda w, x: jnp.diag(jax.nn.log_softmax(x @ w @ x.T)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_gradient_needs_no_whole_op(name):
    assert set(passes(compare(gradient(LOSSES[name]), W, X, in_axes=(None, 0)))) == {3}


def centred(z):
    return jnp.sin(z - z.mean(0))


TIES = {
    "across rows": lambda h: h / jnp.abs(h).max(),
    "within a row": lambda h: centred(h.max(1)),
    "both": lambda h: h.max(1).min(0),
    "segments": lambda h: jax.ops.segment_max(h, np.arange(len(h)) % 3, 3),
    "ranks": lambda h: h[:, 0] * (h[:, 0, :1] >= h[:, 0, 0]).mean(1, keepdims=True),
    "a difference": lambda h: jax.nn.relu(h - h.max(0)) + (h - h.min(0) > 0) * h,
}


@pytest.mark.parametrize("name", TIES)
def test_a_value_equals_its_own_maximum_though_each_sweep_rounds_it_differently(name, monkeypatch):
    counts = itertools.count()

    def rounded(piece, operands):
        return [piece.bind(operands)[0] * (1 + 1e-15 * next(counts))]

    monkeypatch.setitem(_graph.TABLE, "tanh", lambda call: _rule.Rule(all_but(call, (), rounded)))
    monkeypatch.setattr(_device, "measure", lambda *_: None)  # The plan is the same on any machine.
    step = gradient(lambda w, x: TIES[name](jnp.tanh(jnp.sin(x @ w[0]) @ w[1])))
    args = mlp_weights(4, 64, 8), normal(61, 16, 4)
    compare(step, *args, in_axes=(None, 0), memory=110_000, micro_batch=None)


def test_every_way_to_combine():
    def step(x):
        n = (x * 100).astype(int)
        bits = jnp.bitwise_xor.reduce(n), (x > -1).all(0), (x > 1).any(0), (x > 0).T @ (x > 1)
        return bits, x.prod(0), (x - 9).max(0), (x + 9).min(), n.sum(), jnp.ones(3).at[n % 3].add(x)

    compare(step, X, in_axes=0)


@pytest.mark.parametrize("partitionable", [True, False])
def test_draws_are_the_very_numbers(partitionable):
    def step(key, x):
        keys = jax.random.split(key, 7)
        noise = jax.random.normal(key, (3, 7, 4)) + jax.vmap(lambda k: jax.random.uniform(k, [4]))(
            keys
        )
        return x + noise, jax.random.categorical(key, x), keys

    with jax.threefry_partitionable(partitionable):
        wrapped = wbj.wrap(step, in_axes=(None, 0), micro_batch=3, strict=True)
        key = jax.random.PRNGKey(5)
        assert_same(quick(wrapped)(key, X), quick(step)(key, X), tolerance=0)


def test_a_draw_may_be_sharded_along_another_axis():
    def step(key, x):
        return jax.random.bits(key, x.shape, out_sharding=jax.P(None, "d")) + (x > 0)

    mesh = jax.make_mesh([2], ["d"], axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        compare(step, jax.random.key(0), X, in_axes=(None, 0), strict=False)


def test_half_precision_is_summed_in_float32():
    ones = jnp.ones((1000, 1), jnp.bfloat16)
    total = quick(wbj.wrap(lambda x: x.T @ x, in_axes=0, micro_batch=1))(ones)
    assert (total.dtype, total.item()) == (jnp.bfloat16, 1000)


def test_effects_happen_once_and_in_order():
    seen = []

    def step(x):
        jax.debug.callback(lambda total: seen.append(float(total)), jnp.sin(x).sum(), ordered=True)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return x * 2

    quick(wbj.wrap(step, in_axes=0, micro_batch=3))(X)
    jax.effects_barrier()
    assert seen == [pytest.approx(np.sin(X).sum()), "second"]


def test_a_wrapped_function_keeps_its_custom_derivatives_to_any_order():
    def loss(w, x):
        return jnp.square(clipped(jnp.tanh(x @ w)) * lax.stop_gradient(w[0])).sum(), x.argmax(1)

    def twice(fn):
        once = jax.grad(fn, (0, 1), has_aux=True)
        return lambda w, x: (once(w, x), jax.grad(lambda w: jnp.square(once(w, x)[0][0]).sum())(w))

    wrapped = wbj.wrap(loss, in_axes=(None, 0), micro_batch=4)
    assert_same(quick(twice(wrapped))(W, X), quick(twice(loss))(W, X))


@pytest.fixture
def nnx():
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:
        if not (error.name or "").startswith("jax._src"):
            raise
        pytest.skip(f"this Flax does not load with this JAX: {error}")


def test_nnx_modules_are_changed_in_place(nnx):
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 3).mean())(model)
        optimizer.update(model, grads)
        return loss

    def train(step):
        rngs = nnx.Rngs(0)
        shared = nnx.Linear(4, 4, kernel_init=lambda *_: jnp.array(W), param_dtype=float, rngs=rngs)
        model = nnx.Sequential(shared, nnx.Dropout(0.5, rngs=rngs), shared)
        optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
        step = nnx.jit(step)
        return [step(model, optimizer, X) for _ in range(2)], nnx.state((model, optimizer))

    assert_same(train(wbj.wrap(step, in_axes=(None, None, 0), micro_batch=4)), train(step))


def test_nnx_changes_of_structure_and_bare_variables_reach_the_caller(nnx):
    def step(model, total, x):
        total[...] += x.sum(0)
        model.eval()
        model.last = nnx.Variable(model(x).max())
        del model.rngs
        return {"model": model}

    model, total = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Variable(jnp.ones(4))
    result = wbj.wrap(step, in_axes=(None, None, 0), micro_batch=4)(model, total, X)
    assert result["model"] is model and model.deterministic and not hasattr(model, "rngs")
    assert_same([total[...], model.last[...]], [1 + X.sum(0), X.max()])


def test_nnx_variables_that_a_step_only_reads_are_not_written_back(nnx):
    model = nnx.Linear(
        4, 4, kernel_init=lambda *_: jnp.array(W), param_dtype=float, rngs=nnx.Rngs(0)
    )
    step = nnx.grad(lambda model, x: jnp.sin(model(x)).mean())
    wrapped = wbj.wrap(step, in_axes=(None, 0), micro_batch=3)
    assert_same(quick(lambda x: wrapped(model, x))(X), step(model, X))


def test_a_step_may_write_to_a_reference_that_it_closes_over():
    total = jax.new_ref(jnp.ones(4))

    def step(x):
        total[...] += jnp.sin(x).sum(0)
        return x * total[...]

    wanted = 1 + np.sin(X).sum(0)
    assert_same([wbj.wrap(step, in_axes=0, micro_batch=3)(X), total[...]], [X * wanted, wanted])


def data_parallel_step(weights, key, x):
    def loss(weights):
        mine = jax.random.fold_in(key, lax.axis_index("d"))
        h = jnp.tanh(x @ weights[0]) * jax.random.bernoulli(mine, 0.9, (len(x), 256))
        y = mlp(weights[1:], h - lax.pmean(h.mean(0), "d"))
        return jnp.square(y).mean(), y

    (value, y), grads = jax.value_and_grad(loss, has_aux=True)(weights)
    return lax.pmean((value, grads), "d"), y


def with_shard_map(fn, x, **options):
    mesh, whole, rows = jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P(), jax.P("d")
    specs = {"in_specs": (whole, whole, rows), "out_specs": (whole, rows)}
    return quick(jax.shard_map(fn, mesh=mesh, **specs, **options)), x


DEVICES = {
    "pmap": lambda fn, x: (jax.pmap(fn, "d", in_axes=(None, None, 0)), x.reshape(2, -1, 6)),
    "shard_map": with_shard_map,
    "unchecked shard_map": pytest.param(
        functools.partial(with_shard_map, check_vma=False), marks=pytest.mark.slow
    ),
}


@pytest.mark.parametrize("spread", DEVICES.values(), ids=DEVICES)
def test_each_device_has_the_budget(spread):
    budget, shared = 600 << 10, (mlp_weights(6, 256, 3), jax.random.key(0))
    wrapped = wbj.wrap(data_parallel_step, budget, in_axes=(None, None, 0), strict=True)
    results, sizes = [], []
    for fn, x in (spread(each, normal(2 * 480, 6)) for each in (wrapped, data_parallel_step)):
        compiled = fn.lower(*shared, x).compile()
        results.append(compiled(*shared, x))
        sizes.append(jax_support.xla_bytes(compiled))
    assert_same(*results)
    assert sizes[0] <= budget < sizes[1] / 2
    # A device's rows are cut, or else the width of its activations.
    assert wrapped.report.sweeps
    assert all(s.rows == 480 or s.axis.endswith("of [480, 256]") for s in wrapped.report.sweeps)
