"""Run an unchanged full-batch JAX step inside a memory budget, with the full-batch result.

>>> import jax, jax.numpy as jnp, wholebatch.jax
>>> gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).mean())
>>> step = wholebatch.jax.wrap(gradient, "1MiB", in_axes=(None, 0))
>>> jax.jit(step)(jnp.ones((8, 512)), jnp.ones((10_000, 8))).shape
(8, 512)
"""

try:
    import jax as _jax
except ModuleNotFoundError as error:
    raise ImportError("wholebatch: wholebatch.jax needs JAX. pip install jax") from error

if _jax.__version_info__ < (0, 10):
    raise ImportError(
        f"wholebatch: wholebatch.jax needs JAX 0.10 or later, and {_jax.__version__} is installed."
    )

from ._wrap import plan, wrap

__all__ = ["plan", "wrap"]
