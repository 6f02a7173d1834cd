"""Weighted sums of a token's few vectors, in one pass each way. A program holds one token.

The vectors lie in several arrays `[N, count, SIZE]`. `Shares` is `[N, OUTPUTS, all of them]`.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from jgemma.triton.launch import launch


@triton.jit
def _vectors(
    Array: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    found = ()  # type: Any
    if Array is not None:
        for n in tl.static_range(COUNT):
            at = Array + (token * COUNT + n) * SIZE + columns
            found += (tl.load(at, columns < SIZE, 0.0).to(tl.float32),)
    return found


@triton.jit
def _put_sums(
    Array: tl.tensor,
    vectors: tl.tuple,
    Shares: tl.tensor,
    STRIDES: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Sum `n` takes vector `m` times `Shares[n * STRIDES[0] + m * STRIDES[1]]`."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, vectors[0].shape[0])
    for n in tl.static_range(COUNT):
        total = tl.zeros_like(vectors[0])
        for m in tl.static_range(len(vectors)):
            total += tl.load(Shares + n * STRIDES[0] + m * STRIDES[1]) * vectors[m]
        tl.store(Array + (token * COUNT + n) * SIZE + columns, total, columns < SIZE)


@triton.jit
def mix_streams(
    Shares: tl.tensor,
    Streams: tl.tensor,
    First: tl.tensor,
    Second: tl.tensor,
    dOut: tl.tensor,
    Out: tl.tensor,
    dShares: tl.tensor,
    dStreams: tl.tensor,
    dFirst: tl.tensor,
    dSecond: tl.tensor,
    OUTPUTS: tl.constexpr,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Forward if `dOut` is None. `First` and `Second` are single vectors, or None."""
    xs = _vectors(Streams, STREAMS, SIZE, BLOCK) + _vectors(First, 1, SIZE, BLOCK)
    xs += _vectors(Second, 1, SIZE, BLOCK)
    INPUTS: tl.constexpr = len(xs)
    own = tl.program_id(0).to(tl.int64) * (OUTPUTS * INPUTS)
    if dOut is None:
        _put_sums(Out, xs, Shares + own, (INPUTS, 1), OUTPUTS, SIZE)
    else:
        slopes = _vectors(dOut, OUTPUTS, SIZE, BLOCK)
        _put_sums(dStreams, slopes, Shares + own, (1, INPUTS), STREAMS, SIZE)
        if First is not None:
            _put_sums(dFirst, slopes, Shares + own + STREAMS, (1, INPUTS), 1, SIZE)
        if Second is not None:
            _put_sums(dSecond, slopes, Shares + own + STREAMS + 1, (1, INPUTS), 1, SIZE)
        for n in tl.static_range(OUTPUTS):
            for m in tl.static_range(INPUTS):
                tl.store(dShares + own + n * INPUTS + m, tl.sum(slopes[n] * xs[m]))


def run(shares: Any, streams: Any, others: tuple[Any, ...], d_out: Any = None) -> Any:
    """The sums; or given `d_out`, the gradients of `shares`, of `streams` and of two `others`."""
    *tokens, count, size = streams.shape
    inputs = shares, streams, *(*others, None, None)[:2]
    like = [None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    out = jax.ShapeDtypeStruct((*tokens, shares.shape[-2], size), streams.dtype)
    outputs = [out, *[None] * len(like)] if d_out is None else [None, *like]
    block = triton.next_power_of_2(size)
    first, *rest = launch(
        mix_streams,
        *inputs,
        d_out,
        outputs=tuple(outputs),
        grid=(streams.size // (count * size),),
        warps=min(max(block // 256, 1), 16),
        OUTPUTS=shares.shape[-2],
        STREAMS=count,
        SIZE=size,
        BLOCK=block,
    )
    return first if d_out is None else rest
