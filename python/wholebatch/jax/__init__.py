"""Run an unchanged full-batch JAX step inside a memory budget, with the full-batch result.

>>> import jax, jax.numpy as jnp, wholebatch.jax
>>> gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).mean())
>>> step = wholebatch.jax.wrap(gradient, "1MiB", in_axes=(None, 0))
>>> jax.jit(step)(jnp.ones((8, 512)), jnp.ones((10_000, 8))).shape
(8, 512)
"""

from .. import _host_versions

# The version comes first, since an old JAX may not load beside a new NumPy or jaxlib.
_host_versions.require("jax")
try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("wholebatch: wholebatch.jax needs JAX. pip install jax") from error

from ._wrap import plan, wrap  # noqa: E402

__all__ = ["plan", "wrap"]
