"""Sending each token through its few experts, as grouped matmuls.

Tokens are sorted by expert, and each expert's run is padded to whole tiles. A tile then meets one
matrix, so the work follows the tokens and not the number of experts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jgemma import backend
from jgemma.ops.matmul import einsum
from jgemma.ops.mlp import gate
from jgemma.ops.quantized import Quantized, dense

_TILES = (16, 32, 64, 128)


def mixed(
    x: Float[Array, "N D"],
    shares: Float[Array, "N K"],
    chosen: Int[Array, "N K"],
    gate_up: Array | Quantized,
    down: Array | Quantized,
    activation: str,
    updates: Any = (None, None),
) -> Float[Array, "N D"]:
    """The weighted sum of the `chosen` experts' MLPs. A choice out of range adds nothing.

    Each matrix may have an update: `[experts, rank, inputs]` and `[experts, outputs, rank]`.
    """
    count, pairs = down.shape[0], chosen.size

    def mlp(rows: Float[Array, "tiles M D"], owners: Array) -> Array:
        wide = _adapted(rows, gate_up, updates[0], owners)
        hidden, _ = gate(wide.reshape(-1, 2, wide.shape[-1] // 2), None, activation)
        return _adapted(hidden.reshape(*rows.shape[:2], -1), down, updates[1], owners)

    if 2 * pairs <= count:  # Few would share an expert, so each gets a tile and none is sorted.
        owners = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
        rows = jnp.broadcast_to(
            x.repeat(chosen.shape[1], 0)[:, None], (pairs, _TILES[0], x.shape[1])
        )
        return _weighted(mlp(rows, owners)[:, 0], shares)
    tile = next((size for size in _TILES if size * count >= pairs), _TILES[-1])
    tiles = min(pairs, pairs // tile + count)
    experts = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    sizes = jnp.bincount(experts, length=count)
    ends = jnp.cumsum(-(-sizes // tile))
    owners = jnp.searchsorted(ends, jnp.arange(tiles), side="right", method="compare_all")
    order = jnp.argsort(experts)
    padding = jnp.concatenate([jnp.zeros(1, ends.dtype), ends * tile - jnp.cumsum(sizes)])
    sorted_places = jnp.where(
        experts[order] < count, jnp.arange(pairs) + padding[experts[order]], tiles * tile
    )
    places = jnp.zeros_like(order).at[order].set(sorted_places).reshape(chosen.shape)
    sources = jnp.full(tiles * tile, pairs).at[sorted_places].set(order, mode="drop")

    rows = _moved(x, sources // chosen.shape[1], places)
    y = mlp(rows.reshape(tiles, tile, -1), owners).reshape(tiles * tile, -1)
    return _weighted(_moved(y, places.ravel(), sources[:, None]), shares)


def _adapted(x: Float[Array, "tiles M In"], weights: Any, update: Any, owners: Array) -> Array:
    y = grouped(x, weights, owners)
    return y if update is None else y + _low_rank(x, *update, owners)


@functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("low"))
def _low_rank(x: Array, a: Array, b: Array, owners: Array) -> Array:
    def for_tiles(half: Array) -> Array:
        if len(owners) < len(half):
            return half.at[owners].get(mode="fill", fill_value=0).astype(x.dtype)
        # As a product, its gradient needs no scatter.
        chosen = jax.nn.one_hot(owners, len(half), dtype=x.dtype)
        return einsum("te,e...->t...", chosen, half.astype(x.dtype))

    low = checkpoint_name(einsum("tmi,tri->tmr", x, for_tiles(a)), "low")
    return einsum("tmr,tor->tmo", low, for_tiles(b))


def _weighted(each: Float[Array, "NK D"], shares: Float[Array, "N K"]) -> Float[Array, "N D"]:
    return (each.reshape(*shares.shape, -1) * shares[..., None]).sum(1).astype(each.dtype)


@jax.custom_vjp
def _moved(x: Array, rows: Int[Array, " M"], readers: Int[Array, "N K"]) -> Array:
    """`x[rows]`, or zero. With each row's `readers`, the gradient is a gather too."""
    return x.at[rows].get(mode="fill", fill_value=0)


_moved.defvjp(
    lambda x, rows, readers: (_moved(x, rows, readers), readers),
    lambda readers, dy: (dy.at[readers].get(mode="fill", fill_value=0).sum(1), None, None),
)


@jax.custom_vjp
def grouped(x: Float[Array, "tiles M In"], weights: Any, owners: Int[Array, " tiles"]) -> Array:
    """Each tile times its owner's matrix `[Out, In]`. An owner past the last gives zero."""
    return _product(x, weights, owners, backward=False)


def _backward(saved: Any, dy: Array) -> tuple[Array, Any, None]:
    x, weights, owners = saved
    dx = _product(dy, weights, owners, backward=True)
    if isinstance(weights, Quantized):
        return dx, None, None

    def add(index: Array, total: Array) -> Array:
        share = einsum("mo,mi->oi", dy[index], x[index], jnp.float32)
        return total.at[owners[index]].add(share, mode="drop")

    # For frozen weights nothing reads this, and the compiler drops it.
    total = jax.lax.fori_loop(0, len(x), add, jnp.zeros(weights.shape, jnp.float32))
    return dx, total.astype(weights.dtype), None


grouped.defvjp(lambda *inputs: (grouped(*inputs), inputs), _backward)


def _product(x: Array, weights: Any, owners: Array, *, backward: bool) -> Array:
    def kernel(x: Array, weights: Any, owners: Array) -> Array:
        from jgemma.triton import grouped

        if isinstance(weights, Quantized):
            x, weights = jax.lax.optimization_barrier((x, weights))  # Expanded for this use only.
            if len(x) < weights.shape[0]:
                used = owners < weights.shape[0]
                weights, owners = _of(weights, owners), jnp.where(used, jnp.arange(len(x)), len(x))
        return grouped.times(x, dense(weights), owners, backward)

    triton = kernel if x.dtype == jnp.bfloat16 else None
    return backend.choose(
        x, weights, owners, triton=triton, xla=functools.partial(definition, backward)
    )


def definition(backward: bool, x: Array, weights: Any, owners: Array) -> Array:
    def visit(index: Array, y: Array) -> Array:
        matrix = dense(_of(weights, owners[index]))
        return y.at[index].set(einsum("mo,oi->mi" if backward else "mi,oi->mo", x[index], matrix))

    y = jnp.zeros((*x.shape[:2], weights.shape[2 if backward else 1]), x.dtype)
    return jax.lax.fori_loop(0, jnp.sum(owners < weights.shape[0]), visit, y)


def _of(weights: Any, owners: Array) -> Any:
    return jax.tree.map(lambda array: array[owners] if array.ndim else array, weights)
