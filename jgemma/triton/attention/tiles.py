"""Tile sizes for each card, and the moves and arithmetic that all the kernels share.

Kernels see `[B, T, H, D]` as the matrix `[B * T, H * D]`, so nothing is transposed or copied.
"""

import math
from typing import Any, NamedTuple

import jax_triton
import triton
import triton.language as tl
from jaxtyping import Array

from jgemma.triton.attention.plan import BLOCK
from jgemma.triton.launch import card
from jgemma.triton.math import tanh

LOG2_E = tl.constexpr(math.log2(math.e))
# A vision tower's heads of 72 would be padded to 128. On Hopper, the forward pass instead reads
# them where they lie, as a body and a tail that reaches into the next head.
BODY, TAIL = 64, tl.constexpr(16)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiling(NamedTuple):
    """The tile of each kernel."""

    forward: Tile
    dq: Tile
    dkv: Tile


# By head size. The first table was timed on an H100. The second is only sized to fit
# 99 KiB of shared memory, the least that any card since Ampere has.
_HOPPER = {
    64: Tiling(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 2)),
    128: Tiling(Tile(64, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)),
    256: Tiling(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(32, 128, 8, 3)),
    512: Tiling(Tile(64, 32, 8, 2), Tile(64, 32, 8, 1), Tile(16, 64, 8, 2)),
}
_SMALL = {
    64: Tiling(Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
    128: Tiling(Tile(64, 64, 4, 2), Tile(64, 32, 4, 3), Tile(32, 64, 4, 2)),
    256: Tiling(Tile(64, 32, 4, 2), Tile(64, 16, 4, 2), Tile(16, 64, 4, 2)),
    512: Tiling(Tile(32, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}
WITH_TAIL = Tile(128, 64, 4, 3)


def on_hopper() -> bool:
    return card().capability == 90


def tiling(size: int) -> Tiling:
    return (_HOPPER if on_hopper() else _SMALL)[size]


def padded_sizes(queries: int, keys: int, size: int) -> tuple[int, int, int]:
    block, size = BLOCK.value, size if has_tail(size) else max(64, triton.next_power_of_2(size))
    return queries + -queries % block, keys + -keys % block, size


def has_tail(size: int) -> bool:
    return on_hopper() and BODY < size <= BODY + TAIL.value and size % 8 == 0


def constants(q: Array, k: Array, tile: Tile, scale: float, cap: float | None) -> dict[str, Any]:
    """What every kernel is specialised on. A tile is M queries by N keys."""
    (_, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    sizes = {"T": queries, "S": keys, "H": heads, "KV": kv_heads, "D": size}
    tiles = {"M": tile.queries, "N": tile.keys, "warps": tile.warps, "stages": tile.stages}
    return {**sizes, **tiles, "SCALE": scale, "CAP": cap}


def tiled(x: Array, rows: int, width: int | None = None) -> Any:
    """`x` as an operand that `load` reads in tiles of `rows` by one head, by TMA on Hopper."""
    matrix = x.reshape(x.shape[0] * x.shape[1], -1)
    if not on_hopper():
        return matrix
    return jax_triton.TensorDescriptor.from_array(matrix, (rows, width or x.shape[-1]))


@triton.jit
def pointers(
    x: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr = None,
) -> tl.tensor:
    """To some rows of one head, or to their first `WIDTH` columns."""
    corner = x + (row.to(tl.int64) * HEADS + head) * D
    columns = tl.arange(0, D if WIDTH is None else WIDTH)
    return corner + (tl.arange(0, ROWS)[:, None] * (HEADS * D) + columns[None, :])


@triton.jit
def load(
    x: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([row, head * D])
    else:
        tile = tl.load(pointers(x, row, head, ROWS, HEADS, D))
    return tile


@triton.jit
def store(
    x: tl.tensor, row: tl.tensor, head: tl.tensor, tile: tl.tensor, HEADS: tl.constexpr
) -> None:
    tl.store(pointers(x, row, head, tile.shape[0], HEADS, tile.shape[1]), tile.to(tl.bfloat16))


@triton.jit
def capped(dots: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tuple:
    """Scores, as values and the factor that makes them powers of 2; and the slope of the cap.

    The factor is kept apart so that it joins the subtraction that follows in one instruction.
    """
    if CAP is None:
        values, factor, slope = dots, SCALE * LOG2_E, 1.0
    else:
        values = tanh(dots * (SCALE / CAP))
        factor, slope = CAP * LOG2_E, 1 - values * values
    return values, factor, slope


@triton.jit
def seen(key: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """`start <= key < end`, in one comparison."""
    return (key - start).to(tl.uint32) < (end - start).to(tl.uint32)
