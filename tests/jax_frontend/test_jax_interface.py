"""The arguments, the report and the errors of wholebatch.jax."""

import doctest
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wholebatch as wb
import wholebatch.jax as wbj
from jax_support import assert_same, compare, normal, quick, x64, xla_bytes  # noqa: F401
from wholebatch.jax import _wrap

pytestmark = pytest.mark.usefixtures("x64")

W, X = normal(4, 64), normal(600, 4)
gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).mean())


def test_pytorch_is_not_loaded():
    code = """
import sys, numpy, wholebatch.jax
print(wholebatch.jax.wrap(lambda x: x.sum(), in_axes=0, micro_batch=2)(numpy.ones(5)))
libraries = open("/proc/self/maps").read() if sys.platform == "linux" else ""
assert "torch" not in sys.modules and "libtorch" not in libraries and "libc10" not in libraries
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "5.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("module", [wbj, sys.modules[wbj.wrap.__module__]])
def test_the_docstrings_run(module):
    with jax.enable_x64(False):
        failed, tried = doctest.testmod(module)
    assert tried > 0 == failed


def test_in_axes_is_a_prefix_of_the_arguments_and_keywords_have_their_batch_first():
    def step(batch, mode, *, weights):
        assert mode == "train" and batch["none"] is None
        return {"sum": (batch["x"].T * weights[:, None] * batch["scale"]).sum(0)}, batch["x"], None

    batch = {"x": X[:7].T, "scale": np.float64(2), "none": None}
    wrapped = wbj.wrap(step, in_axes=[{"x": -1, "scale": None, "none": 0}, None], micro_batch=3)
    found = quick(lambda batch, weights: wrapped(batch, "train", weights=weights))(batch, X[:7, 0])
    assert_same(found, step(batch, "train", weights=X[:7, 0]))
    assert [(s.rows, s.micro_batch) for s in wrapped.report.sweeps] == [(7, 3)]


def test_a_new_number_needs_no_new_trace_unless_the_step_branches_on_it():
    traces = []

    def scaled(rate, x):
        traces.append(rate)
        return rate * x.sum()

    wrapped = wbj.wrap(scaled, in_axes=(None, 0), micro_batch=2)
    assert [wrapped(rate, np.ones(4)) for rate in (0.5, 2.0)] == [2, 8]
    assert len(traces) == 1
    wrapped = wbj.wrap(lambda n, x: x.sum() if n > 1 else x.max(), in_axes=(None, 0), micro_batch=2)
    assert [wrapped(n, np.ones(4)) for n in (1, 2)] == [1, 4]


def test_a_step_that_closes_over_arrays_is_planned_once(monkeypatch):
    fit, plans = _wrap.fit, []
    monkeypatch.setattr(_wrap, "fit", lambda *args: plans.append(args) or fit(*args))
    w, columns = jnp.asarray(W), jnp.array([3, 1])

    def step(x):
        return (x @ w)[:, columns].sum(0) + W[0, :2]

    wrapped = wbj.wrap(step, in_axes=0, micro_batch=3)
    assert_same([wrapped(X[:7]), wrapped(X[7:14])], [step(X[:7]), step(X[7:14])])
    assert len(plans) == 1


def test_a_number_that_jit_leaves_static_stays_a_number():
    def step(decay, x):
        return (1 - decay) * x.sum(), isinstance(decay, float)

    wrapped = wbj.wrap(step, in_axes=(None, 0), micro_batch=2)
    with jax.enable_x64(False):
        found, wanted = (jax.jit(f, static_argnums=0)(0.9999, np.ones(4)) for f in (wrapped, step))
    assert_same(found, wanted)


def test_a_step_may_close_over_tracers_and_be_mapped():
    def outer(wrap):
        return jax.vmap(lambda w: wrap(lambda x: gradient(w, x))(X[:7]))

    wrapping = outer(lambda fn: wbj.wrap(fn, in_axes=0, micro_batch=3))
    with jax.checking_leaks():
        found = quick(wrapping)(np.stack([W, -W / 2]))
    assert_same(found, quick(outer(lambda fn: fn))(np.stack([W, -W / 2])))


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_batch_that_fits_is_not_swept(rows):
    def step(w, x):
        return x @ w, x.sum(0), jnp.asarray(1.0)

    assert [s.rows for s in compare(step, W, X[:rows], in_axes=(None, 0)).sweeps] == [rows]
    assert "scan" not in str(jax.make_jaxpr(wbj.wrap(step, in_axes=(None, 0)))(W, X[:rows]))


def test_results_keep_their_weak_types():
    def step(x):
        return jnp.where(x > 0, 1.0, 2.0), jnp.where(x > 0, 1, 2).max()

    wrapped = wbj.wrap(step, in_axes=0, micro_batch=7)
    assert jax.make_jaxpr(wrapped)(X).out_avals == jax.make_jaxpr(step)(X).out_avals


def test_plan_gives_the_report_of_wrap():
    wrapped = wbj.wrap(gradient, "100KiB", in_axes=(None, 0))
    assert wrapped.report is None
    wrapped(W, X)
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    planned = wbj.plan(gradient, W, shape, memory="100KiB", in_axes=(None, 0))
    assert isinstance(planned, wb.Report)
    assert json.loads(planned.to_json()) == json.loads(wrapped.report.to_json()) | {
        "is_estimate": True
    }
    assert 0 < planned.peak_bytes <= planned.budget_bytes == 100 << 10 < planned.unsplit_bytes
    assert __file__ in planned.sweeps[0].cause and planned.sweeps[0].cause in str(planned)


def test_a_primitive_without_a_rule_runs_whole_and_is_reported():
    def step(x):
        ranked = jnp.sort(jnp.tanh(x), axis=0)
        return jnp.exp(ranked).sum()

    jnp.sort(X[:7], axis=0)  # JAX keeps this trace, with this line in it.
    where = f"{__file__}:{step.__code__.co_firstlineno + 1}"
    report = compare(step, X[:7], in_axes=0, strict=False)
    assert [(op.name, op.where) for op in report.whole_ops] == [("sort", where)]
    assert len(report.sweeps) == 2
    with pytest.raises(RuntimeError, match=f"sort at {where} has no rule"):
        wbj.wrap(step, in_axes=0, strict=True)(X[:7])


def test_the_budget_that_an_error_asks_for_is_enough():
    with pytest.raises(wb.BudgetError, match="needs a budget of at least") as caught:
        wbj.wrap(gradient, 1000, in_axes=(None, 0))(W, X)
    needed = caught.value.needed_bytes
    assert caught.value.budget_bytes == 1000
    assert (
        xla_bytes(jax.jit(wbj.wrap(gradient, needed, in_axes=(None, 0))).lower(W, X).compile())
        <= needed
    )


def test_a_budget_over_what_is_free_warns():
    with pytest.warns(UserWarning, match="are free on cpu") as caught:
        jax.eval_shape(wbj.wrap(gradient, "1000TiB", in_axes=(None, 0)), W, X)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory": "lots"}, ValueError, "not a number with a known unit"),
        ({"memory": 0}, ValueError, "must be positive"),
        ({"memory": [1]}, TypeError, "as a memory budget"),
        ({"micro_batch": 0}, ValueError, "at least 1"),
        ({"micro_batch": 1.5}, TypeError, "must be an integer"),
        ({"in_axes": "0"}, TypeError, "as in jax.vmap"),
        ({"in_axes": {"x": 0}}, TypeError, "as in jax.vmap"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        wbj.wrap(gradient, **{"in_axes": 0} | options)


@pytest.mark.parametrize(
    ("in_axes", "args", "message"),
    [
        ((0,), (W, X), "1 entries for 2 positional"),
        ((None, (0, 0)), (W, X), "must be a prefix"),
        ((None, 2), (W, X), r"args\[1\] at axis 2, but its shape is \(600, 4\)"),
        (0, ({"rate": 0.1}, X), r"args\[0\]\['rate'\] at axis 0"),
        (None, (W, X), "nothing to split"),
        (0, (X, X[1:]), r"args\[0\] has 600 rows, args\[1\] has 599 rows"),
    ],
)
def test_arguments_that_do_not_match_in_axes_are_named(in_axes, args, message):
    with pytest.raises(ValueError, match=message):
        wbj.wrap(lambda a, b: a + b, in_axes=in_axes)(*args)


def test_a_batch_that_is_sharded_by_its_type_is_sent_to_shard_map():
    mesh = jax.make_mesh([2], ["d"], axis_types=(jax.sharding.AxisType.Explicit,))
    with pytest.raises(ValueError, match=r"inside jax\.shard_map"):
        wbj.wrap(jnp.sum, in_axes=0)(jax.device_put(X, jax.NamedSharding(mesh, jax.P("d"))))


def test_a_step_with_effects_refuses_to_be_differentiated():
    def step(x):
        jax.debug.print("{}", x.sum())
        return x.sum()

    with pytest.raises(TypeError, match="Take the gradient inside"):
        jax.grad(wbj.wrap(step, in_axes=0))(X)
