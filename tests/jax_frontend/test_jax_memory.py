"""A wrapped JAX step stays inside its budget: by XLA's analysis, and by the resident set."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_support
import wholebatch.jax as wbj
from jax_support import xla_bytes

MIB = 1 << 20
#: What threads and the kernel libraries take beside XLA's own buffers.
SLACK = 8 * MIB
#: Each with the share of the plain step's memory that it gets.
STEPS = {
    "transformer": (lambda: jax_support.transformer_step(128, 128, width=32), 8),
    "resnet": (lambda: jax_support.resnet_step(128, 32, width=16), 4),
    "uneven transformer": (lambda: jax_support.transformer_step(251, 64, width=64, layers=2), 8),
    "uneven resnet": (lambda: jax_support.resnet_step(251, 32, width=16, blocks=3), 4),
    "contrastive": (lambda: jax_support.contrastive_step(1009, 64, tokens=64), 8),
    "maml": (lambda: jax_support.maml_step(20_011, 128), 8),
}


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, jitted):
    """In a process of its own, whose heap holds nothing that the step could reuse."""
    make, share = STEPS[name]
    step, args, in_axes = make()
    args = jax.block_until_ready(jax.device_put(args))
    budget = (
        xla_bytes(jax.jit(step).lower(*args).compile({"xla_backend_optimization_level": 0}))
        // share
    )
    run = wrapped = wbj.wrap(step, budget, in_axes=in_axes, strict=True)
    if jitted:
        run = jax.jit(wrapped).lower(*args).compile()
    jax.block_until_ready(run(*args))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes("VmRSS")
    jax.block_until_ready(run(*args))
    growth = resident_bytes("VmHWM") - before
    return budget, xla_bytes(run) if jitted else wrapped.report.peak_bytes, growth


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("transformer", "called"),
        pytest.param("resnet", "called", marks=pytest.mark.slow),
        *(pytest.param(name, "jitted", marks=pytest.mark.slow) for name in list(STEPS)[2:]),
    ],
)
def test_a_step_takes_a_share_of_the_plain_one(name, how):
    budget, analysed, growth = json.loads(
        subprocess.check_output([sys.executable, __file__, name, how])
    )
    assert analysed <= budget
    assert growth <= budget + SLACK


def test_a_draw_is_made_a_piece_at_a_time():
    def step(key, x):
        return (x[:, None] * jax.random.normal(key, (len(x), 1 << 16))).max()

    shape = jax.ShapeDtypeStruct((1 << 17,), np.float32)
    report = wbj.plan(step, jax.random.key(0), shape, memory="8MiB", in_axes=(None, 0))
    assert report.peak_bytes <= 8 * MIB < 32 << 30 <= report.unsplit_bytes


#: XLA copies what the planner takes for a view, or for an operand that is read in place.
UNSEEN = {
    "a transpose": lambda x: jnp.einsum("abc,adc->bd", x, x),
    "pooling": jax.grad(lambda x: nn.max_pool(x[..., None], (3, 3), padding="SAME").sum()),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_memory_that_only_xla_sees_is_inside_the_budget(name):
    step, x = UNSEEN[name], jax.ShapeDtypeStruct((2000, 4, 256), np.float32)
    budget = xla_bytes(jax.jit(step).lower(x).compile()) // 2
    assert xla_bytes(jax.jit(wbj.wrap(step, budget, in_axes=0)).lower(x).compile()) <= budget


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2] == "jitted")))
