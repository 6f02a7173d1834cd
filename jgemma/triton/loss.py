"""A row of logits to its label's log-probability and that number's gradient, in one pass.

Exponentials are taken relative to the label's logit, so no maximum is needed first, and they are
left unnormalised: the caller scales the product with the head, which is far smaller.

Slopes in fp8 have far less range, so they are kept within e^8 of 16. The label's own slope, a sum
of all the others, is then returned apart, in Own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jgemma.triton.launch import launch
from jgemma.triton.math import tanh

BLOCK, WARPS = 2048, 4


@triton.jit
def _capped(raw: tl.tensor, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logit, and its slope."""
    logit, slope = raw.to(tl.float32), 1.0
    if SOFTCAP is not None:
        t = tanh(logit * (1 / SOFTCAP))
        logit, slope = SOFTCAP * t, 1 - t * t
    return logit, slope


@triton.jit
def _sweep(
    Logits: tl.tensor,
    Slopes: tl.tensor,
    label: tl.tensor,
    shift: tl.tensor,
    SOFTCAP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of `exp(logit - shift)` over all but the label, and the largest of those logits."""
    total = tl.zeros((BLOCK,), tl.float32)
    largest = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logit, slope = _capped(tl.load(Logits + columns, columns < SIZE), SOFTCAP)
        logit = tl.where((columns < SIZE) & (columns != label), logit, float("-inf"))
        weight = tl.exp(logit - shift)
        total += weight
        largest = tl.maximum(largest, logit)
        if Slopes is not None:
            tl.store(
                Slopes + columns, (-weight * slope).to(Slopes.dtype.element_ty), columns < SIZE
            )
    return tl.sum(total), tl.max(largest)


@triton.jit
def label_log_prob(
    Logits: tl.tensor,
    Labels: tl.tensor,
    Values: tl.tensor,
    Scales: tl.tensor,
    Slopes: tl.tensor,
    Own: tl.tensor,
    SOFTCAP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    Logits += row * SIZE
    if Slopes is not None:
        Slopes += row * SIZE
    label = tl.load(Labels + row)
    logit, slope = _capped(tl.load(Logits + label), SOFTCAP)
    lift, room = (0.0, 60.0) if Own is None else (2.77, 8.0)
    shift = logit - lift
    others, largest = _sweep(Logits, Slopes, label, shift, SOFTCAP, SIZE, BLOCK)
    if largest > logit + room:  # So unlikely a label that the sums come near to overflow.
        shift = largest - lift
        others, largest = _sweep(Logits, Slopes, label, shift, SOFTCAP, SIZE, BLOCK)
    total = others + tl.exp(logit - shift)
    tl.store(Values + row, logit - shift - tl.log(total))
    tl.store(Scales + row, 1 / total)
    if Own is not None:
        tl.store(Own + row, others * slope)
    elif Slopes is not None:
        tl.debug_barrier()  # Another thread wrote this entry during the sweep.
        tl.store(Slopes + label, others * slope)


def label_terms(logits: Any, labels: Any, softcap: float | None, slopes: Any) -> Any:
    """As `jgemma.ops.loss.label_terms`."""
    rows, size = logits.shape
    column = jax.ShapeDtypeStruct((rows,), jnp.float32)
    wide = None if slopes is None else jax.ShapeDtypeStruct(logits.shape, slopes)
    own = column if slopes == jnp.float8_e5m2 else None
    return launch(
        label_log_prob,
        logits,
        labels,
        outputs=(column, column, wide, own),
        grid=(rows,),
        warps=WARPS,
        SOFTCAP=softcap,
        SIZE=size,
        BLOCK=min(BLOCK, triton.next_power_of_2(size)),
    )
