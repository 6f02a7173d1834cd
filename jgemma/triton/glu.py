"""The MLP's gate, with all the LoRA work that touches its wide arrays done in the same pass.

    gate, up = Wide + Low @ Up^T;  out = activation(gate) * up;  next_low = out @ Down^T

Wide is [tokens, 2, width], Low [tokens, 2, rank], Up [2, width, rank] and Down [rank, width].
Without adapters, the last three are None.

For fp8, the forward pass also finds the largest input and output, and the backward pass writes
Wide's gradient in 8 bits, divided by Scale.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jgemma.triton.launch import card, launch
from jgemma.triton.math import tanh


class Blocks(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: int
    """For each core of the card."""


FORWARD = Blocks(64, 128, 4, 2, 8)
FORWARD_WITH_PEAKS = Blocks(64, 64, 4, 3, 8)
# By rank: a larger one leaves fewer registers for the tile.
BACKWARD = {16: Blocks(64, 64, 4, 3, 18), 32: Blocks(64, 64, 4, 2, 8), 64: Blocks(32, 64, 4, 3, 8)}


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its value and slope. GELU and SiLU are both `x * (1 + tanh(f(x))) / 2`."""
    if ACTIVATION == "gelu":
        square = x * x
        t = tanh(x * (0.7978845608 + 0.0356774081 * square))
        half_rate = 0.3989422804 + 0.0535161122 * square
    else:
        t = tanh(0.5 * x)
        half_rate = 0.25
    share = 0.5 + 0.5 * t
    return x * share, share + x * half_rate * (1 - t * t)


@triton.jit
def _thin(pointer: tl.tensor, index: tl.tensor, live: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """Rows `index` of an array whose last axis is the rank."""
    return tl.load(pointer + index[:, None] * RANK + tl.arange(0, RANK), live[:, None], 0.0)


@triton.jit
def _put_thin(
    pointer: tl.tensor, index: tl.tensor, live: tl.tensor, value: tl.tensor, RANK: tl.constexpr
) -> None:
    tl.store(pointer + index[:, None] * RANK + tl.arange(0, RANK), value, live[:, None])


@triton.jit
def glu_forward(
    Wide: tl.tensor,
    Low: tl.tensor,
    Up: tl.tensor,
    DownT: tl.tensor,
    Out: tl.tensor,
    NextLow: tl.tensor,
    Peaks: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program holds a block of rows and walks along its share of the columns."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live_rows = rows < count
    if Low is not None:
        low_gate = _thin(Low, 2 * rows, live_rows, RANK)
        low_up = _thin(Low, 2 * rows + 1, live_rows, RANK)
        next_low = tl.zeros((ROWS, RANK), tl.float32)
    peak_in, peak_out = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        columns = (tl.program_id(1) * STEPS + step) * COLUMNS + tl.arange(0, COLUMNS)
        live_columns = columns < WIDTH
        live = live_rows[:, None] & live_columns
        wide = Wide + rows[:, None] * (2 * WIDTH) + columns
        gate = tl.load(wide, live, 0.0).to(tl.float32)
        up = tl.load(wide + WIDTH, live, 0.0).to(tl.float32)
        if Low is not None:
            gate = tl.dot(low_gate, _thin(Up, columns, live_columns, RANK).T, gate)
            up = tl.dot(low_up, _thin(Up, WIDTH + columns, live_columns, RANK).T, up)
        out = (activate(gate, ACTIVATION)[0] * up).to(Out.dtype.element_ty)
        tl.store(Out + rows[:, None] * WIDTH + columns, out, live)
        if Peaks is not None:
            peak_in = tl.maximum(peak_in, tl.max(tl.maximum(tl.abs(gate), tl.abs(up)), 1))
            peak_out = tl.maximum(peak_out, tl.max(tl.abs(out.to(tl.float32)), 1))
        if Low is not None:
            next_low = tl.dot(out, _thin(DownT, columns, live_columns, RANK), next_low)
    if Low is not None:
        _put_thin(NextLow, tl.program_id(1) * count + rows, live_rows, next_low, RANK)
    if Peaks is not None:
        Peaks += 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
        tl.store(Peaks, tl.max(peak_in))
        tl.store(Peaks + 1, tl.max(peak_out))


@triton.jit
def glu_backward(
    Wide: tl.tensor,
    Low: tl.tensor,
    Up: tl.tensor,
    DownT: tl.tensor,
    dOut: tl.tensor,
    dNextLow: tl.tensor,
    Scale: tl.tensor,
    dWide: tl.tensor,
    dLow: tl.tensor,
    dAdapters: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program holds a block of columns and walks down its share of the rows."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live_columns = columns < WIDTH
    if Low is not None:
        gate_b = _thin(Up, columns, live_columns, RANK)
        up_b = _thin(Up, WIDTH + columns, live_columns, RANK)
        down_a = _thin(DownT, columns, live_columns, RANK)
        d_gate_b = tl.zeros((COLUMNS, RANK), tl.float32)
        d_up_b = tl.zeros((COLUMNS, RANK), tl.float32)
        d_down_a = tl.zeros((COLUMNS, RANK), tl.float32)
    gain = 1.0 if Scale is None else 1 / tl.load(Scale)
    for step in tl.range(steps, num_stages=STAGES):
        rows = (tl.program_id(1) * steps + step).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        live_rows = rows < count
        live = live_rows[:, None] & live_columns
        wide = rows[:, None] * (2 * WIDTH) + columns
        gate = tl.load(Wide + wide, live, 0.0).to(tl.float32)
        up = tl.load(Wide + wide + WIDTH, live, 0.0).to(tl.float32)
        d_out = tl.load(dOut + rows[:, None] * WIDTH + columns, live, 0.0).to(tl.float32)
        if Low is not None:
            low_gate = _thin(Low, 2 * rows, live_rows, RANK)
            low_up = _thin(Low, 2 * rows + 1, live_rows, RANK)
            d_next_low = _thin(dNextLow, rows, live_rows, RANK)
            gate = tl.dot(low_gate, gate_b.T, gate)
            up = tl.dot(low_up, up_b.T, up)
            d_out = tl.dot(d_next_low, down_a.T, d_out)
        value, slope = activate(gate, ACTIVATION)
        d_gate, d_up = d_out * up * slope, d_out * value
        tl.store(dWide + wide, (d_gate * gain).to(dWide.dtype.element_ty), live)
        tl.store(dWide + wide + WIDTH, (d_up * gain).to(dWide.dtype.element_ty), live)
        if Low is not None:
            d_gate, d_up = d_gate.to(Low.dtype.element_ty), d_up.to(Low.dtype.element_ty)
            d_gate_b = tl.dot(d_gate.T, low_gate, d_gate_b)
            d_up_b = tl.dot(d_up.T, low_up, d_up_b)
            d_down_a = tl.dot((value * up).to(d_up.dtype).T, d_next_low, d_down_a)
            share = 2 * (tl.program_id(0).to(tl.int64) * count + rows)
            _put_thin(dLow, share, live_rows, tl.dot(d_gate, gate_b), RANK)
            _put_thin(dLow, share + 1, live_rows, tl.dot(d_up, up_b), RANK)
    if Low is not None:
        share = tl.program_id(1) * 3 * WIDTH + columns
        _put_thin(dAdapters, share, live_columns, d_gate_b, RANK)
        _put_thin(dAdapters, share + WIDTH, live_columns, d_up_b, RANK)
        _put_thin(dAdapters, share + 2 * WIDTH, live_columns, d_down_a, RANK)


def _shares(held: int, walked: int, blocks: Blocks) -> tuple[int, int]:
    """Split a walk over `walked` blocks so that the card is full: shares, and steps in each."""
    steps = triton.cdiv(walked, max(blocks.programs * card().cores // held, 1))
    return triton.cdiv(walked, steps), steps


def _run(kernel: Any, blocks: Blocks, wide: Any, low: Any, *operands: Any, **keywords: Any) -> Any:
    return launch(
        kernel,
        wide,
        low,
        *operands,
        count=wide.shape[0],
        warps=blocks.warps,
        stages=blocks.stages,
        WIDTH=wide.shape[2],
        RANK=0 if low is None else low.shape[2],
        ROWS=blocks.rows,
        COLUMNS=blocks.columns,
        STAGES=blocks.stages,
        **keywords,
    )


def forward(
    wide: Any, low: Any, up: Any, down_t: Any, activation: str, peaks: bool = False
) -> tuple[Any, Any, Any]:
    count, _, width = wide.shape
    blocks = FORWARD_WITH_PEAKS if peaks else FORWARD
    held = triton.cdiv(count, blocks.rows)
    shares, steps = _shares(held, triton.cdiv(width, blocks.columns), blocks)
    out = jax.ShapeDtypeStruct((count, width), wide.dtype)
    common: dict[str, Any] = {"grid": (held, shares), "ACTIVATION": activation, "STEPS": steps}
    operands = glu_forward, blocks, wide, low, up, down_t
    if low is None:
        return _run(*operands, outputs=(out, None, None), **common)
    parts = jax.ShapeDtypeStruct((shares, count, low.shape[2]), jnp.float32)
    largest: Any = jax.ShapeDtypeStruct((held * shares, 2), jnp.float32) if peaks else None
    out, parts, largest = _run(*operands, outputs=(out, parts, largest), **common)
    return out, parts.sum(0).astype(wide.dtype), largest.max(0) if peaks else None


def backward(
    wide: Any,
    low: Any,
    up: Any,
    down_t: Any,
    d_out: Any,
    d_next_low: Any,
    activation: str,
    scale: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """Gradients of the first four arguments; those of the adapters are float32."""
    count, _, width = wide.shape
    blocks = BACKWARD[rank := 16 if low is None else low.shape[2]]
    if rank == 64 and not card().is_roomy:
        blocks = blocks._replace(stages=2)
    held = triton.cdiv(width, blocks.columns)
    shares, steps = _shares(held, triton.cdiv(count, blocks.rows), blocks)
    d_wide = jax.ShapeDtypeStruct(wide.shape, wide.dtype if scale is None else jnp.float8_e5m2)
    common: dict[str, Any] = {"grid": (held, shares), "ACTIVATION": activation, "steps": steps}
    operands = glu_backward, blocks, wide, low, up, down_t, d_out, d_next_low, scale
    if low is None:
        return _run(*operands, outputs=(d_wide, None, None), **common)[0], None, None, None
    # Each program writes its share of a sum, where atomics would make the result vary by run.
    d_low = jax.ShapeDtypeStruct((held, *low.shape), low.dtype)
    d_adapters = jax.ShapeDtypeStruct((shares, 3, *down_t.shape), jnp.float32)
    d_wide, d_low, d_adapters = _run(*operands, outputs=(d_wide, d_low, d_adapters), **common)
    d_low = d_low.sum(0, jnp.float32).astype(low.dtype)
    return d_wide, d_low, d_adapters[:, :2].sum(0), d_adapters[:, 2].sum(0)
