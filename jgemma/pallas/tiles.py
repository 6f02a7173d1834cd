"""Block sizes, and the arithmetic that the attention kernels share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

LANES = 128
EMPTY = -1e30
# A v4 core has this much vector memory. Later ones have 64 or 128 MiB, and let a kernel use at
# least this much by default.
VECTOR_MEMORY = 16 * 2**20


def vector_bytes(block: int, size: int, itemsize: int) -> int:
    """What the largest kernel, that of dK and dV, holds for square tiles of `block` by `size`."""
    operands = 2 * 6 * block * size * itemsize  # Q, K, V, dO, dK and dV, each double-buffered.
    columns = 2 * 4 * block * LANES * 4  # Spans, log-sum-exp and delta, each padded to a lane.
    sums = 2 * 2 * block * size * 4  # Two float32 sums, and the products that are added to them.
    scores = 6 * block * block * 4  # Scores, mask, cap's slope, P, dP and dS.
    return operands + columns + sums + scores


def block_for(size: int, length: int) -> int:
    """The largest block that fits in float32 and that `length` fills more than half of."""
    fitting = (n for n in (512, 256) if vector_bytes(n, size, 4) <= VECTOR_MEMORY)
    return next((n for n in fitting if n < 2 * length), LANES)


def visits(start: Array, end: Array, height: int, width: int) -> tuple[Array, Array]:
    """For each block of `height` queries: its first block of `width` keys, and their number."""
    start, end = (x.reshape(len(x), -1, height) for x in (start, end))
    stop = -(-jnp.where(start < end, end, 0).max(-1) // width)
    first = jnp.minimum(jnp.where(start < end, start // width, stop[..., None]).min(-1), stop)
    return first, stop - first


def visited(first: Any, count: Any, at: Any, step: Any) -> Any:
    """The block of a step. Past the last it stays the same, so that nothing more is fetched."""
    return first[at] + jnp.minimum(step, jnp.maximum(count[at] - 1, 0))


def dot(left: Array, right: Array, *, transposed: bool = False) -> Array:
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    axes = ((1,), (int(transposed),)), ((), ())
    return lax.dot_general(left.astype(right.dtype), right, axes, precision, jnp.float32)


def scores(left: Array, right: Array, scale: float, softcap: float | None) -> tuple[Array, Any]:
    """Scores of each row of `left` with each of `right`, and their slope in the raw product."""
    raw = dot(left, right, transposed=True)
    if softcap is None:
        return raw * scale, scale
    squashed = jnp.tanh(raw * (scale / softcap))
    return softcap * squashed, scale * (1 - squashed * squashed)


def seen(start: Array, end: Array, block: Any, shape: tuple[int, ...], axis: int) -> Array:
    """The mask of a tile whose keys, those of `block`, lie along `axis`."""
    key = block * shape[axis] + lax.broadcasted_iota(jnp.int32, shape, axis)
    return (start <= key) & (key < end)


def launch(
    kernel: Callable[..., None],
    plan: tuple[Array, Array],
    grid: tuple[int, ...],
    inputs: Sequence[tuple[Array, pl.BlockSpec]],
    outputs: Sequence[tuple[Any, pl.BlockSpec]],
    sums: Sequence[tuple[int, int]],
    **options: Any,
) -> Any:
    """Run over `grid`, and then over as many steps as the `plan`'s longest visit.

    The plan is prefetched to scalar memory. The first three axes are independent.
    """
    grid = (*grid, jnp.maximum(plan[1].max(), 1))  # type: ignore[arg-type]
    order = ["parallel"] * 3 + ["arbitrary"] * (len(grid) - 3)
    return pl.pallas_call(
        functools.partial(kernel, **options),
        out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=grid,
            in_specs=[spec for _, spec in inputs],
            out_specs=[spec for _, spec in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=order),  # type: ignore[arg-type]
        name=kernel.__name__,
    )(*(x.ravel() for x in plan), *(array for array, _ in inputs))
