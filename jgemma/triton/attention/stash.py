"""dK and dV as plain matrix products, from tiles of P and dS that the dQ kernel leaves behind.

With heads of 256 and up that is two matmuls in place of five, worth the trip through memory.
The stash is `[B * H * S / 128, T, 128]`; only tiles in the plan are written and read. It is
quadratic, so it is used only up to a fixed size, and lives only during one layer's backward pass.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jgemma.triton.attention import plan
from jgemma.triton.attention.plan import BLOCK
from jgemma.triton.attention.tiles import Tile, constants, load, on_hopper, tiled
from jgemma.triton.launch import launch

LARGEST_BYTES = 2 << 30
WIDTH = 256  # A program takes this much of a head.
_TILE = Tile(queries=64, keys=BLOCK.value, warps=8, stages=3)


def buffer(q: Array, k: Array) -> jax.ShapeDtypeStruct:
    """Room for P, or for dS."""
    batch, queries, heads, _ = q.shape
    shape = batch * heads * k.shape[1] // BLOCK.value, queries, BLOCK.value
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def pays(q: Array, k: Array) -> bool:
    return (
        on_hopper() and q.shape[3] >= WIDTH and 4 * math.prod(buffer(q, k).shape) <= LARGEST_BYTES
    )


def key_gradients(
    q: Array, k: Array, d_out: Array, p: Array, ds: Array, key_plan: Array, scale: float
) -> tuple[Array, Array]:
    batch, keys, kv_heads, size = k.shape
    return launch(
        attention_dkv_from_stash,
        *(tiled(x, _TILE.queries, min(x.shape[-1], WIDTH)) for x in (ds, q, p, d_out)),
        key_plan,
        outputs=(k, k),
        grid=(2 * kv_heads * size // WIDTH, keys // _TILE.keys, batch),
        W=WIDTH,
        SHUFFLED=size == WIDTH,
        **constants(q, k, _TILE, scale, None),
    )


@triton.jit
def row_of(
    head: tl.tensor, block: tl.tensor, query: tl.tensor, T: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Where a query meets a block of keys. `head` counts through the whole batch."""
    return (head * (S // BLOCK) + block) * T + query


@triton.jit
def write(
    Stash: tl.tensor,
    tile: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Stores a tile of 32 keys straight from the registers in which the tensor cores left it.

    A thread holds pairs of keys 8 apart, in two rows 8 apart. Reordered so that those are the
    16 bytes that it would store anyway, the tile needs no shared memory, of which none is left.
    Rows go to their true places; keys stay shuffled until `_unshuffled`.
    """
    M: tl.constexpr = tile.shape[0]
    tile = tile.reshape(M // 16, 2, 8, 4, 4, 2).permute(1, 0, 2, 4, 3, 5).reshape(M, 32)
    i = tl.arange(0, M)
    rows = i % (M // 2) // 8 * 16 + i // (M // 2) * 8 + i % 8
    corner = row_of(head, key // BLOCK, query, T, S) * BLOCK + key % BLOCK
    tl.store(
        Stash + tl.multiple_of(corner, 32) + (rows[:, None] * BLOCK + tl.arange(0, 32)[None, :]),
        tile,
    )


@triton.jit
def _unshuffled(i: tl.tensor) -> tl.tensor:
    return i // 32 * 32 + i // 2 % 4 * 8 + i // 8 % 4 * 2 + i % 2


@triton.jit
def attention_dkv_from_stash(
    DS: tl.tensor,
    Q: tl.tensor,
    P: tl.tensor,
    DOut: tl.tensor,
    Plan: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    W: tl.constexpr,
    SHUFFLED: tl.constexpr,
) -> None:
    """Even programs give a block of dK, and odd ones of dV, summed over the heads of a group."""
    GROUP: tl.constexpr = H // KV
    PARTS: tl.constexpr = D // W
    part = tl.program_id(0) // 2 % PARTS
    kv_head, block, batch = tl.program_id(0) // (2 * PARTS), tl.program_id(1), tl.program_id(2)
    slot, kind = batch * S + block * BLOCK, tl.program_id(0) % 2
    first, stop, _, _ = plan.read(Plan, slot)
    total = tl.zeros([BLOCK, W], tl.float32)
    # One loop is empty. As the branches of an `if`, each may get shared memory of its own.
    for KIND in tl.static_range(2):
        for step in range((stop - first) // M * GROUP * (kind == KIND)):
            query, head = stop - M - step // GROUP * M, kv_head * GROUP + step % GROUP
            row = row_of(batch * H + head, block, query, T, S)
            tile = load(P if KIND else DS, row, 0, M, 1, BLOCK)
            x = load(DOut if KIND else Q, batch * T + query, head * PARTS + part, M, H * PARTS, W)
            total = tl.dot(tile.T, x, total)
    slots = slot + (_unshuffled(tl.arange(0, BLOCK)) if SHUFFLED else tl.arange(0, BLOCK))
    Out = DV if kind else DK
    pointers = Out + (slots[:, None] * KV + kv_head) * D + part * W + tl.arange(0, W)[None, :]
    tl.store(pointers, (total * tl.where(kind == 0, SCALE, 1.0)).to(tl.bfloat16))
