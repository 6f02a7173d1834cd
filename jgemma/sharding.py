"""The mesh of devices, and what code that runs on one device of it may ask."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jgemma.errors import JGemmaError

# The later an axis, the more it communicates, and the closer its devices are.
AXES = ("data", "fsdp", "sequence", "tensor")
ROWS = ("data", "fsdp")
TOKENS = P(ROWS, "sequence")

MeshLike = str | Mapping[str, int] | Mesh


def make_mesh(sizes: MeshLike) -> Mesh | None:
    """From `"fsdp=4,tensor=2"`, a dict or a mesh. One size may be -1, for all devices left."""
    if isinstance(sizes, Mesh):
        shape = _shape(dict(sizes.shape), sizes.size)
        order = sorted(range(len(sizes.shape)), key=lambda at: AXES.index(sizes.axis_names[at]))
        devices = sizes.devices.transpose(order).reshape(shape)
    else:
        shape = _shape(_parsed(sizes), jax.device_count())
        if math.prod(shape) < jax.device_count() and jax.process_count() > 1:
            raise JGemmaError(
                f"With several hosts, a mesh must use all {jax.device_count()} devices."
            )
        devices = mesh_utils.create_device_mesh(
            shape, jax.devices()[: math.prod(shape)], allow_split_physical_axes=True
        )
    return Mesh(devices, AXES) if devices.size > 1 else None


def _parsed(sizes: Any) -> dict[str, Any]:
    try:
        if isinstance(sizes, str):
            return {k.strip(): int(n) for k, n in (pair.split("=") for pair in sizes.split(","))}
        return dict(sizes)
    except (TypeError, ValueError):
        raise JGemmaError(f"mesh must be such as fsdp=4,tensor=2; not {sizes!r}.") from None


def _shape(sizes: dict[str, Any], available: int) -> tuple[int, ...]:
    for name, size in sizes.items():
        if name not in AXES or not isinstance(size, int) or (size < 1 and size != -1):
            raise JGemmaError(f"A mesh gives whole sizes to {', '.join(AXES)}; not {name}={size}.")
    shape = [sizes.get(axis, 1) for axis in AXES]
    fixed = abs(math.prod(shape))
    if fixed > available or shape.count(-1) > 1 or (-1 in shape and available % fixed):
        raise JGemmaError(f"The mesh {sizes} cannot be laid over the {available} devices here.")
    return tuple(available // fixed if size == -1 else size for size in shape)


def ways(mesh: Any, *axes: str) -> int:
    return 1 if mesh is None else math.prod(mesh.shape[axis] for axis in axes)


def describe(mesh: Any) -> str:
    return ",".join(f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1)


def on(mesh: Any, spec: P | None = None) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, spec or P())


def pin(tree: Any, mesh: Any, spec: P | None = None) -> Any:
    """Lay a traced tree out as `spec` says; by default, whole on every device."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, on(mesh, spec))


def per_device(function: Callable[..., Any], mesh: Any, inputs: Any, outputs: Any) -> Any:
    # Kernels do not say how their results vary over the mesh, so that is not checked.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def padded(x: Array, mesh: Any, value: int = 0) -> Array:
    """`[rows, length, ...]`, grown so that it splits as `TOKENS`."""
    spare = -x.shape[0] % ways(mesh, *ROWS), -x.shape[1] % ways(mesh, "sequence")
    return jnp.pad(x, [(0, n) for n in (*spare, *[0] * (x.ndim - 2))], constant_values=value)


def own_rows(count: int, mesh: Any) -> Collection[int]:
    """Those of a batch's rows that this host must make, for `spread`."""
    if not _is_spread(count, mesh):
        return range(count)
    places = NamedSharding(mesh, P(ROWS)).addressable_devices_indices_map((count,))
    return {row for index in places.values() for row in range(count)[index[0]]}  # type: ignore[index]


def spread(batch: Any, mesh: Any) -> Any:
    """One batch from each host's `own_rows` of it."""
    if not _is_spread(len(batch.tokens), mesh):
        return batch
    where = NamedSharding(mesh, P(ROWS))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, where, x.__getitem__), batch
    )


def _is_spread(rows: int, mesh: Any) -> bool:
    return jax.process_count() > 1 and rows % ways(mesh, *ROWS) == 0


# The rest are for code under `per_device`, and do nothing outside it.


def size(axis: str) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[axis] if axis in mesh.manual_axes else 1


def index(axis: str) -> Any:
    return jax.lax.axis_index(axis) if size(axis) > 1 else 0


def total(x: Array, axis: str) -> Array:
    return jax.lax.psum(x, axis) if size(axis) > 1 else x


def own_tokens(x: Array) -> Array:
    """This device's part of whole rows."""
    length = x.shape[1] // size("sequence")
    return jax.lax.dynamic_slice_in_dim(x, index("sequence") * length, length, axis=1)


def all_tokens(x: Array) -> Array:
    return jax.lax.all_gather(x, "sequence", axis=1, tiled=True) if size("sequence") > 1 else x


def gathered(weight: Any, spec: P, needed_by: Array) -> Any:
    """A weight's FSDP shards put together, no sooner than `needed_by` is ready."""
    if size("fsdp") == 1 or "fsdp" not in spec:
        return weight
    weight, _ = jax.lax.optimization_barrier((weight, jax.lax.stop_gradient(needed_by)))
    axis = tuple(spec).index("fsdp")
    gather = functools.partial(jax.lax.all_gather, axis_name="fsdp", axis=axis, tiled=True)
    return jax.tree.map(lambda x: gather(x) if x.ndim else x, weight)
