"""The device that a step will run on, and what XLA says that the step takes there."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from .. import _planner
from ._rows import Array


def is_concrete(array: object) -> bool:
    return isinstance(array, jax.Array | np.ndarray | np.generic | int | float | complex) and (
        not isinstance(array, jax.core.Tracer)
    )


def device_of(arrays: Sequence[Array]) -> Any:
    for array in arrays:
        if isinstance(array, jax.Array) and is_concrete(array):
            return min(array.sharding.addressable_devices, key=lambda device: device.id)
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def free_bytes(device: Any) -> int:
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    # Host devices share one memory.
    return _planner.free_host_bytes() // max(jax.sharding.get_abstract_mesh().size, 1)


def _tracks_variance(jaxpr: Jaxpr) -> bool:
    """Whether it was traced under a shard_map with check_vma."""
    variables = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    return any(getattr(getattr(v.aval, "mat", None), "varying", ()) for v in variables) or any(
        map(_tracks_variance, subjaxprs(jaxpr))
    )


def _lower_on_mesh(fn: Callable[..., Any], jaxpr: Jaxpr, device: Any) -> Any:
    """Lowers `fn` as a program of its own, under a shard_map like the one that is being traced.

    What differs between devices gets a leading axis over them.
    """
    abstract = jax.sharding.get_abstract_mesh()
    devices = np.array(jax.devices(device.platform)[: abstract.size]).reshape(abstract.axis_sizes)
    mesh = Mesh(devices, abstract.axis_names)
    in_specs, out_specs = (
        [jax.P(tuple(a for a in mesh.axis_names if a in var.aval.mat.varying)) for var in variables]
        for variables in (jaxpr.invars, jaxpr.outvars)
    )
    arguments = [
        jax.ShapeDtypeStruct(
            (int(np.prod([mesh.shape[axis] for axis in var.aval.mat.varying])), *var.aval.shape),
            var.aval.dtype,
            sharding=NamedSharding(mesh, spec),
            weak_type=var.aval.weak_type,
        )
        for var, spec in zip(jaxpr.invars, in_specs, strict=True)
    ]

    def on_device(*arrays: Array) -> list[Array]:
        return [lax.expand_dims(out, [0]) for out in fn(*(lax.squeeze(a, [0]) for a in arrays))]

    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        mapped = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            check_vma=_tracks_variance(jaxpr),
        )
        return jax.jit(mapped).lower(*arguments)


def measure(jitted: Any, jaxpr: Jaxpr, arrays: Sequence[Array], device: Any) -> int | None:
    """The temporaries and results of a function on one device, by compiling it.

    `jaxpr` has the function's types. None if it compiles only as a part of its caller, as with a
    collective over an axis of vmap.
    """
    mesh = jax.sharding.get_abstract_mesh()
    named = {getattr(effect, "name", None) for effect in jaxpr.effects} - {None}
    manual = set(mesh.manual_axes)
    is_mixed = bool(manual) and manual != set(mesh.axis_names)
    unmatched = is_mixed or mesh.size > jax.device_count(device.platform) or not named <= manual
    if unmatched or any(type(effect).__name__ == "ErrorEffect" for effect in jaxpr.effects):
        return None
    if mesh.manual_axes:
        lowered = _lower_on_mesh(jitted, jaxpr, device)
    elif all(map(is_concrete, arrays)):
        lowered = jitted.lower(*arrays)  # The call that follows finds it compiled.
    else:
        avals = [var.aval for var in jaxpr.invars]
        if any(not aval.sharding.mesh.empty for aval in avals):
            return None
        lowered = jitted.lower(*avals)
    analysis = lowered.compile().memory_analysis()
    if analysis is None:
        return None
    return int(analysis.temp_size_in_bytes + analysis.output_size_in_bytes)
