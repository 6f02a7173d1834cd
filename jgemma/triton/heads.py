"""From the fused projection to Q, K and V in one pass: split, normalise and rotate.

A program holds a few tokens of one key head's group, and each head as its two halves.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from jgemma.triton.launch import launch
from jgemma.triton.norm import normalise, normalise_backward

TOKENS = 4


@triton.jit
def _swap_halves(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, BLOCK // 2)), (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(second, first), (0, 2, 1)), x.shape)


@triton.jit
def _angles(
    Cos: tl.tensor, Sin: tl.tensor, tokens: tl.tensor, live: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    columns = tl.arange(0, SIZE)[None, :]
    at = tokens * (SIZE // 2) + tl.max_contiguous(columns % (SIZE // 2), [1, SIZE // 2])
    sign = tl.where(columns < SIZE // 2, -1.0, 1.0)
    return tl.load(Cos + at, live, 0.0), tl.load(Sin + at, live, 0.0) * sign


@triton.jit
def turned(
    x: tl.tensor,
    Gain: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tl.tensor:
    """Rows of queries or of keys, normalised and rotated."""
    SIZE: tl.constexpr = x.shape[1]
    cos, sin = _angles(Cos, Sin, tokens, live, SIZE)
    wide = x.to(tl.float32)
    if Gain is not None:
        gain = tl.load(Gain + tl.arange(0, SIZE)[None, :]).to(tl.float32) + OFFSET
        wide = normalise(wide, gain, SIZE, EPSILON)
    return (wide * cos + _swap_halves(wide, SIZE) * sin).to(x.dtype)


@triton.jit
def split_heads(
    Fused: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    QGain: tl.tensor,
    KGain: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    dFused: tl.tensor,
    count: tl.tensor,
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SLOTS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Forward if `dFused` is None. Otherwise Q, K and V hold their gradients, and are read."""
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    group = tokens * tl.num_programs(1) + tl.program_id(1)
    columns = tl.arange(0, SIZE)[None, :]
    live = tokens < count
    cos, sin = _angles(Cos, Sin, tokens, live, SIZE)
    # With one slot for both, the value's gradient waits for the key's, so values come first.
    waiting = tl.zeros((TOKENS, SIZE), tl.float32)
    for slot in tl.static_range(GROUP + 1 if KEY_SLOTS else GROUP - 1, -1, -1):
        source = slot if slot < GROUP + KEY_SLOTS else GROUP
        fused = (group * (GROUP + KEY_SLOTS) + source) * SIZE + columns
        if slot < GROUP:
            head = Q + (group * GROUP + slot) * SIZE + columns
        else:
            head = (K if slot == GROUP else V) + group * SIZE + columns
        gain = 1.0
        if QGain is not None and slot <= GROUP:
            gain = tl.load((QGain if slot < GROUP else KGain) + columns).to(tl.float32) + OFFSET
        if dFused is None:
            x = tl.load(Fused + fused, live).to(tl.float32)
            if QGain is not None and (slot <= GROUP or VALUE_NORM):
                x = normalise(x, gain, SIZE, EPSILON)
            if slot <= GROUP:
                x = x * cos + _swap_halves(x, SIZE) * sin
            tl.store(head, x, live)
        else:
            dx = tl.load(head, live).to(tl.float32)
            if slot <= GROUP:
                dx = dx * cos - _swap_halves(dx, SIZE) * sin
            if QGain is not None and (slot <= GROUP or VALUE_NORM):
                x = tl.load(Fused + fused, live).to(tl.float32)
                dx = normalise_backward(dx, x, gain, SIZE, EPSILON)
            if KEY_SLOTS == 1 and slot > GROUP:
                waiting = dx
            else:
                tl.store(
                    dFused + fused, dx + waiting if KEY_SLOTS == 1 and slot == GROUP else dx, live
                )


def _run(shape: tuple[int, ...], style: Any, *operands: Any, **keywords: Any) -> Any:
    batch, length, kv_heads, slots, size = shape
    tokens = max(TOKENS * 256 // size, 1)
    return launch(
        split_heads,
        *operands,
        grid=(triton.cdiv(batch * length, tokens), kv_heads),
        count=batch * length,
        OFFSET=style.norm.offset,
        EPSILON=style.norm.epsilon,
        GROUP=slots - style.key_slots,
        KEY_SLOTS=style.key_slots,
        VALUE_NORM=style.value_norm,
        SIZE=size,
        TOKENS=tokens,
        **keywords,
    )


def gain_pair(gains: Any) -> tuple[Any, ...]:
    return (*(gains or ()), None, None)[:2]


def forward(fused: Any, rotation: Any, gains: Any, style: Any) -> Any:
    batch, length, kv_heads, slots, size = fused.shape
    q, k = (
        jax.ShapeDtypeStruct((batch, length, heads, size), fused.dtype)
        for heads in (kv_heads * (slots - style.key_slots), kv_heads)
    )
    outputs = (q, k, k) if style.key_slots else (q, None, None)
    operands = fused, *rotation, *gain_pair(gains)
    return _run(fused.shape, style, *operands, dFused=None, outputs=outputs)


def backward(d_heads: Any, fused: Any, rotation: Any, gains: Any, style: Any) -> Any:
    operands = fused if gains else None, *rotation, *gain_pair(gains), *d_heads
    return _run(
        fused.shape, style, *operands, outputs=jax.ShapeDtypeStruct(fused.shape, fused.dtype)
    )
