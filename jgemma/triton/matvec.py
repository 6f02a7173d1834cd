"""A few rows times a quantised weight, which is read once and expanded only in registers.

On the tensor cores a program needs 64 outputs, so the inputs are split among programs too.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jgemma.triton.launch import card, launch

OUTPUTS, INPUTS = 64, 128
STAGES = 3
PROGRAMS = 3  # For each core.


def lookup_assembly(values: np.ndarray) -> str:
    """PTX that turns four bytes of codes ($4) into the bfloat16 `values` of their high halves ($0,
    $1) and their low halves ($2, $3).

    `prmt` picks four of eight bytes by four nibbles. A table of 16 two-byte values takes two picks
    for each byte of the value, and a third to choose between them by the code's top bit.
    """
    planes = values.astype(jnp.bfloat16).view(np.uint8).reshape(16, 2).T.copy().view("<u4")
    lines = ["and.b32 index, $4, 0x77777777;", "shr.b32 half, $4, 1;"]
    lines += ["and.b32 half, half, 0x44444444;", "or.b32 half, half, 0x32103210;"]
    for high, low in (("$0", "$2"), ("$1", "$3")):
        for name, words in zip(("small", "large"), planes, strict=True):
            lines += [
                f"prmt.b32 a, {words[0]:#x}, {words[1]:#x}, index;",
                f"prmt.b32 b, {words[2]:#x}, {words[3]:#x}, index;",
                f"prmt.b32 {name}, a, b, half;",
            ]
        lines += [
            f"prmt.b32 {high}, small, large, 0x7351;",
            f"prmt.b32 {low}, small, large, 0x6240;",
        ]
        lines += ["shr.b32 index, index, 16;", "shr.b32 half, half, 16;"]
    return "\n".join(["{", ".reg .b32 index, half, a, b, small, large;", *lines, "}"])


@triton.jit
def _add(
    total: tl.tensor, weights: tl.tensor, X: tl.tensor, live: tl.tensor, scales: tl.tensor
) -> tl.tensor:
    """`X` points at `[inputs, rows]`. `scales` is None, or has one for each block of inputs."""
    x = tl.load(X, live, 0.0)
    if scales is not None:
        blocks = tl.reshape(
            weights, (scales.shape[0], scales.shape[1], x.shape[0] // scales.shape[1])
        )
        weights = tl.reshape(blocks * scales[:, :, None], weights.shape)
    return tl.dot(weights.to(x.dtype), x, total)


@triton.jit
def matvec(
    X: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Y: tl.tensor,
    COUNT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LOOKUP: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """With `LOOKUP`, codes are two to a byte, with a scale for each 64. Otherwise, for each row."""
    PACKED: tl.constexpr = 1 if LOOKUP is None else 2
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    rows = tl.arange(0, ROWS)[None, :]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * INPUTS
        columns = first // PACKED + tl.arange(0, INPUTS // PACKED)
        inside = columns < WIDTH // PACKED
        at = Codes + outputs * (WIDTH // PACKED) + columns
        codes = tl.load(at, (outputs < HEIGHT) & inside, 0.0)
        x, live = X + rows * WIDTH + columns[:, None] * PACKED, inside[:, None] & (rows < COUNT)
        if LOOKUP is None:
            total = _add(total, codes, x, live, None)
        else:
            blocks = first // 64 + tl.arange(0, INPUTS // 64)
            has_scale = (outputs < HEIGHT) & (blocks < WIDTH // 64)
            scales = tl.load(Scales + outputs * (WIDTH // 64) + blocks, has_scale, 0.0)
            even, odd = tl.inline_asm_elementwise(
                LOOKUP, "=&r,=&r,=&r,=&r,r", [codes], (tl.bfloat16, tl.bfloat16), True, 4
            )
            total = _add(_add(total, even, x, live, scales), odd, x + 1, live, scales)
    if LOOKUP is None and Scales is not None:
        total *= tl.load(Scales + outputs * SCALE_STRIDE, outputs < HEIGHT)
    at = Y + (tl.program_id(1) * COUNT + rows) * HEIGHT + outputs
    tl.store(at, total, (outputs < HEIGHT) & (rows < COUNT))


def times(x: Any, codes: Any, scales: Any, table: np.ndarray | None) -> Any:
    """`x @ weight.T` for `codes [outputs, ...]`. `table` holds the values of 4-bit codes."""
    (count, width), height = x.shape, len(codes)
    inputs = min(INPUTS, triton.next_power_of_2(width))
    held, walked = triton.cdiv(height, OUTPUTS), triton.cdiv(width, inputs)
    steps = triton.cdiv(walked, max(PROGRAMS * card().cores // held, 1))
    splits = triton.cdiv(walked, steps)
    parts = launch(
        matvec,
        x,
        codes,
        None if scales is None else scales.ravel(),
        stages=STAGES,
        outputs=jax.ShapeDtypeStruct(
            (splits, count, height), x.dtype if splits == 1 else "float32"
        ),
        grid=(held, splits),
        COUNT=count,
        HEIGHT=height,
        WIDTH=width,
        LOOKUP=None if table is None else lookup_assembly(table),
        SCALE_STRIDE=int(scales is not None and scales.size > 1),
        ROWS=max(triton.next_power_of_2(count), 16),
        STEPS=steps,
        OUTPUTS=OUTPUTS,
        INPUTS=inputs,
    )
    return parts.sum(0).astype(x.dtype)
