"""Gemma 3n's sparse gate in one pass each way. A program holds one row."""

from typing import Any

import jax
import triton
import triton.language as tl

from jgemma.triton.glu import activate
from jgemma.triton.launch import launch


@triton.jit
def sparse_gate(
    Wide: tl.tensor,
    dOut: tl.tensor,
    Result: tl.tensor,
    CUTOFF: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`Result` is the output, or given `dOut`, the gradient of `Wide`."""
    start, columns = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, BLOCK)
    live, at = columns < SIZE, 2 * start + columns
    gate = tl.load(Wide + at, live, 0.0).to(tl.float32)
    up = tl.load(Wide + at + SIZE, live, 0.0).to(tl.float32)
    centred = tl.where(live, gate - tl.sum(gate) / SIZE, 0.0)
    spread = tl.sqrt(tl.sum(centred * centred) / SIZE + 1e-30)
    kept = tl.maximum(centred - spread * CUTOFF, 0.0)
    value, slope = activate(kept, "gelu")
    if dOut is None:
        tl.store(Result + start + columns, value * up, live)
    else:
        d_out = tl.load(dOut + start + columns, live, 0.0).to(tl.float32)
        d_kept = tl.where(kept > 0, d_out * up * slope, 0.0)
        d_gate = d_kept - tl.sum(d_kept) / SIZE * (1 + centred * (CUTOFF / spread))
        tl.store(Result + at, d_gate, live)
        tl.store(Result + at + SIZE, d_out * value, live)


def run(cutoff: float, wide: Any, d_out: Any = None) -> Any:
    *rows, _, size = wide.shape
    block = triton.next_power_of_2(size)
    return launch(
        sparse_gate,
        wide,
        d_out,
        outputs=jax.ShapeDtypeStruct((*rows, size) if d_out is None else wide.shape, wide.dtype),
        grid=(wide.size // (2 * size),),
        warps=min(max(block // 512, 1), 32),
        CUTOFF=cutoff,
        SIZE=size,
        BLOCK=block,
    )
