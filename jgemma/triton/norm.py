"""A step of the residual stream, `x = (x + norm(y)) * scalar; h = norm(x)`, in one pass.

A program holds one row at a time. An operand that is None drops its part of the formula.
"""

import math
from typing import Any

import jax
import triton
import triton.language as tl

from jgemma.triton.launch import launch

SUMMED_ROWS = 16  # For each program, when the gains are trained.


@triton.jit
def _inverse_rms(x: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) / SIZE + EPSILON)


@triton.jit
def normalise(
    x: tl.tensor, gain: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    return x * _inverse_rms(x, SIZE, EPSILON) * gain


@triton.jit
def normalise_backward(
    d_out: tl.tensor, x: tl.tensor, gain: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    inverse = _inverse_rms(x, SIZE, EPSILON)
    d_unit = d_out * gain
    along = tl.sum(d_unit * x, axis=-1, keep_dims=True) / SIZE
    return inverse * (d_unit - x * (along * inverse * inverse))


@triton.jit
def _row(pointer: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(pointer + columns, columns < SIZE, 0.0).to(tl.float32)


@triton.jit
def _put(pointer: tl.tensor, row: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    tl.store(pointer + columns, row, columns < SIZE)


@triton.jit
def norm_forward(
    X: tl.tensor,
    Y: tl.tensor,
    Post: tl.tensor,
    Scalar: tl.tensor,
    Pre: tl.tensor,
    Sum: tl.tensor,
    H: tl.tensor,
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * SIZE
    x = _row(X + start, SIZE, BLOCK)
    if Y is not None:
        y = _row(Y + start, SIZE, BLOCK)
        if Post is not None:
            y = normalise(y, _row(Post, SIZE, BLOCK) + OFFSET, SIZE, EPSILON)
        x += y
        if Scalar is not None:
            x *= tl.load(Scalar).to(tl.float32)
        x = x.to(Sum.dtype.element_ty).to(tl.float32)
        _put(Sum + start, x, SIZE, BLOCK)
    if Pre is not None:
        _put(H + start, normalise(x, _row(Pre, SIZE, BLOCK) + OFFSET, SIZE, EPSILON), SIZE, BLOCK)


@triton.jit
def norm_backward(
    dSum: tl.tensor,
    dH: tl.tensor,
    Sum: tl.tensor,
    Y: tl.tensor,
    Post: tl.tensor,
    Scalar: tl.tensor,
    Pre: tl.tensor,
    dX: tl.tensor,
    dY: tl.tensor,
    dPost: tl.tensor,
    dPre: tl.tensor,
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`dPost` and `dPre` take each program's sum over its `ROWS`."""
    to_post, to_pre = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in tl.range(ROWS, num_stages=min(ROWS, 2)):
        start = (tl.program_id(0).to(tl.int64) * ROWS + row) * SIZE
        dx = _row(dSum + start, SIZE, BLOCK)
        if Post is not None:
            y = _row(Y + start, SIZE, BLOCK)
        if Pre is not None:
            dh, x = _row(dH + start, SIZE, BLOCK), _row(Sum + start, SIZE, BLOCK)
            dx += normalise_backward(dh, x, _row(Pre, SIZE, BLOCK) + OFFSET, SIZE, EPSILON)
            to_pre += normalise(x, dh, SIZE, EPSILON)
        if Scalar is not None:
            dx *= tl.load(Scalar).to(tl.float32)
        if dX is not None:
            _put(dX + start, dx, SIZE, BLOCK)
        if Post is not None:
            dy = normalise_backward(dx, y, _row(Post, SIZE, BLOCK) + OFFSET, SIZE, EPSILON)
            _put(dY + start, dy, SIZE, BLOCK)
            to_post += normalise(y, dx, SIZE, EPSILON)
    if dPost is not None:
        _put(dPost + tl.program_id(0) * SIZE, to_post, SIZE, BLOCK)
    if dPre is not None:
        _put(dPre + tl.program_id(0) * SIZE, to_pre, SIZE, BLOCK)


def _by_row(kernel: Any, *operands: Any, wanted: tuple[Any, ...], **constants: Any) -> Any:
    """The kernel's outputs, each shaped like the array that is `wanted` for it, or None."""
    size = operands[0].shape[-1]
    block = triton.next_power_of_2(size)
    return launch(
        kernel,
        *operands,
        outputs=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), wanted),
        grid=(operands[0].size // size // constants.get("ROWS", 1),),
        warps=min(max(block // 512, 1), 16),
        SIZE=size,
        BLOCK=block,
        **constants,
    )


def forward(
    x: Any, y: Any, post: Any, scalar: Any, pre: Any, offset: float, epsilon: float
) -> tuple[Any, Any]:
    wanted = None if y is None else x, None if pre is None else x
    total, h = _by_row(
        norm_forward, x, y, post, scalar, pre, wanted=wanted, OFFSET=offset, EPSILON=epsilon
    )
    return x if total is None else total, h


def backward(
    d_sum: Any, d_h: Any, stream: Any, pre: Any, style: Any, with_gains: bool
) -> tuple[Any, ...]:
    """The gradients of `x` and `y`, and `with_gains`, of `post` and `pre`."""
    (total, y, post, scalar), size = stream, d_sum.shape[-1]
    rows = math.gcd(d_sum.size // size, SUMMED_ROWS) if with_gains else 1
    sums = jax.ShapeDtypeStruct((d_sum.size // size // rows, size), "float32")
    dx, dy, *parts = _by_row(
        norm_backward,
        *(d_sum, d_h, None if pre is None else total, None if post is None else y),
        *(post, scalar, pre),
        wanted=(
            None if pre is None and scalar is None else d_sum,
            None if post is None else d_sum,
            sums if with_gains and post is not None else None,
            sums if with_gains and pre is not None else None,
        ),
        OFFSET=style.offset,
        EPSILON=style.epsilon,
        ROWS=rows,
    )
    pairs = zip(parts, (post, pre), strict=True)
    d_gains = [None if part is None else part.sum(0).astype(gain.dtype) for part, gain in pairs]
    dx = d_sum if dx is None else dx
    return dx, dx if dy is None else dy, *d_gains
