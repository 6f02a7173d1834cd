"""One row times a weight, with what comes before and after it in a block done in the same kernel.

    Sum = (X + norm(Y, Post)) * Scalar;  Out = weight @ norm(Sum, Pre) + Up @ Low

With `ACTIVATION`, the weight is a gate's two halves and `Out` is the gate's output. An operand that
is None drops its part. Reading the weight is the whole cost, so a program asks for all of its rows
at once, and works out the norms for itself while they arrive.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jgemma.triton.glu import activate
from jgemma.triton.launch import launch

RUN = tl.constexpr(8)  # The inputs that a thread takes in each step.
MOST_STEPS = 12


class Blocks(NamedTuple):
    outputs: int
    warps: int
    prefetch: bool = False


def blocks_for(height: int, width: int, bits: int) -> Blocks:
    warps = triton.next_power_of_2(triton.cdiv(width, MOST_STEPS * 32 * RUN.value))
    return Blocks(4 if bits == 16 else 8, min(warps, 16))


@triton.jit
def _columns(step: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    return step * COUNT + tl.arange(0, COUNT)[:, None]


@triton.jit
def _tile(
    Array: tl.tensor, at: tl.tensor, columns: tl.tensor, live: tl.tensor, EACH: tl.constexpr
) -> tl.tensor:
    """Each thread takes just the weights of its own inputs, however wide a load could be."""
    columns += tl.program_id(1)  # It is 0, but a constant would lose the hints.
    columns = tl.multiple_of(tl.max_contiguous(columns, [EACH, 1]), [EACH, 1])
    return tl.load(Array + at + columns, live, 0.0, eviction_policy="evict_first")


@triton.jit
def _get(pointer: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _summed(
    stream: tl.tuple,
    columns: tl.tensor,
    inverse: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS: tl.constexpr,
) -> tl.tensor:
    X, Y, Post, Scalar = stream
    x = _get(X, columns, WIDTH)
    if HAS[0]:
        y = _get(Y, columns, WIDTH)
        if HAS[1]:
            y *= inverse * (_get(Post, columns, WIDTH) + OFFSET)
        x = (x + y) * tl.load(Scalar).to(tl.float32) if HAS[2] else x + y
    return x


@triton.jit
def _lane_values(Table: tl.tensor) -> tl.tensor:
    """In each lane of a warp, another of the table's 16 values."""
    return tl.load(
        Table + tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1) % 16
    )


@triton.jit
def _looked_up(words: tl.tensor, x: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Each word's eight 4-bit codes times their inputs. A code names the lane with its value."""
    parts = tl.split(tl.reshape(x, (words.shape[0], 1, 2, 2, 2)))
    total = tl.zeros(words.shape, tl.float32)
    for n in tl.static_range(8):
        part = tl.split(tl.split(parts[n % 2])[n // 2 % 2])[n // 4]
        codes = words >> 4 * (n ^ 1)
        total += part * tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [values, codes], tl.float32, True, 1
        )
    return total


@triton.jit
def vector_product(
    X: tl.tensor,
    Y: tl.tensor,
    Post: tl.tensor,
    Scalar: tl.tensor,
    Pre: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Table: tl.tensor,
    Low: tl.tensor,
    Up: tl.tensor,
    Sum: tl.tensor,
    Out: tl.tensor,
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    SLOT: tl.constexpr,
    SLOTS: tl.constexpr,
    FIRST: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """With `Table`, codes are 4 bits, with a scale for each 64. Otherwise a scale is for a row.

    Rows come in groups of `SLOTS` runs of `SLOT`. The `FIRST` runs share one adapter, and each of
    the rest has its own.
    """
    STEPS: tl.constexpr = (WIDTH + INPUTS - 1) // INPUTS
    HAS: tl.constexpr = tl.constexpr((Y is not None, Post is not None, Scalar is not None))
    rows = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    if ACTIVATION is not None:
        rows = rows // 2 + rows % 2 * (HEIGHT // 2)
    at = rows[None, :].to(tl.int64) * WIDTH

    if PREFETCH:
        ROW: tl.constexpr = WIDTH if Table is None else WIDTH // 2
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, $3; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r,r",
            [
                Codes + rows.to(tl.int64) * ROW,
                tl.full([OUTPUTS], ROW * Codes.dtype.element_ty.primitive_bitwidth // 8, tl.int32),
                tl.full([OUTPUTS], OUTPUTS, tl.int32),
            ],
            tl.int32,
            False,
            1,
        )

    inverse = 1.0
    if Post is not None:
        squares = tl.zeros((INPUTS, 1), tl.float32)
        for step in tl.static_range(STEPS):
            y = _get(Y, _columns(step, INPUTS), WIDTH)
            squares += y * y
        inverse = tl.rsqrt(tl.sum(squares) / WIDTH + EPSILON)

    stream = X, Y if HAS[0] else X, Post if HAS[1] else X, Scalar if HAS[2] else X
    squares = tl.zeros((INPUTS, 1), tl.float32)
    sums = tl.zeros((INPUTS // RUN, OUTPUTS), tl.float32)
    for step in tl.static_range(STEPS):
        columns = _columns(step, INPUTS)
        x = _summed(stream, columns, inverse, OFFSET, WIDTH, HAS)
        if Pre is not None:
            squares += x * x
            x *= _get(Pre, columns, WIDTH) + OFFSET
        if Table is None:
            tile = _tile(Codes, at, columns, columns < WIDTH, RUN)
            terms = tile.to(tl.float32) * x
            sums += tl.sum(tl.reshape(terms, (INPUTS // RUN, RUN, OUTPUTS)), 1)
        else:
            runs = _columns(step, INPUTS // RUN)
            Words, live = Codes.to(tl.pointer_type(tl.int32)), runs < WIDTH // RUN
            words = _tile(Words, at // RUN, runs, live, 1)
            scales = _tile(Scales, at // 64, runs * RUN // 64, live, 1)
            sums += _looked_up(words, x, _lane_values(Table)) * scales

    total = tl.sum(sums, 0)
    if Pre is not None:
        total *= tl.rsqrt(tl.sum(squares) / WIDTH + EPSILON)
    if Scales is not None and Table is None:
        total *= tl.load(Scales + rows * SCALE_STRIDE)
    if Low is not None:
        ranks = tl.arange(0, triton.next_power_of_2(RANK))[:, None]
        part = tl.maximum(rows // SLOT % SLOTS - (FIRST - 1), 0)[None, :]
        low = _get(Low + part * RANK, ranks, RANK)
        total += tl.sum(_get(Up + rows[None, :] * RANK, ranks, RANK) * low, 0)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, (OUTPUTS // 2, 2)))
        total = activate(gate, ACTIVATION)[0] * up
        rows = tl.program_id(0) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    tl.store(Out + rows, total)

    if Sum is not None and tl.program_id(0) == 0:
        for first in range(STEPS):
            places = _columns(first, INPUTS)
            tl.store(
                Sum + places, _summed(stream, places, inverse, OFFSET, WIDTH, HAS), places < WIDTH
            )


def times(
    stream: Any,
    gain: Any,
    style: Any,
    codes: Any,
    scales: Any = None,
    table: np.ndarray | None = None,
    *,
    update: Any = (None, None, ()),
    activation: str | None = None,
    dtype: Any = None,
) -> tuple[Any, Any]:
    """The stream's sum, and a vector. `codes` is `[outputs, ...]`, and `table` has their values."""
    x, height, (low, up, parts) = stream.x, len(codes), update
    bits = 8 * codes.dtype.itemsize if table is None else 4
    blocks = blocks_for(height, x.size, bits)
    outputs = min(blocks.outputs, height & -height)
    out = jax.ShapeDtypeStruct((height // 2 if activation else height,), dtype or x.dtype)
    summed = None if stream.y is None else jax.ShapeDtypeStruct(x.shape, x.dtype)
    total, out = launch(
        vector_product,
        *stream,
        gain,
        codes,
        None if scales is None else scales.ravel(),
        None if table is None else jnp.asarray(table),
        low,
        up,
        outputs=(summed, out),
        grid=(height // outputs,),
        warps=blocks.warps,
        OFFSET=style.offset if style else 0.0,
        EPSILON=style.epsilon if style else 0.0,
        ACTIVATION=activation,
        HEIGHT=height,
        WIDTH=x.size,
        RANK=0 if up is None else up.shape[-1],
        SLOT=0 if up is None else up.shape[-2],
        SLOTS=len(parts),
        FIRST=parts.count(0),
        SCALE_STRIDE=int(scales is not None and scales.size > 1),
        OUTPUTS=outputs,
        PREFETCH=blocks.prefetch,
        INPUTS=32 * RUN.value * blocks.warps,
        **({} if summed else {"Sum": None}),  # type: ignore[arg-type]
    )
    return x if total is None else total, out
