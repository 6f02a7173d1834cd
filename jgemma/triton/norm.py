"""A step of the residual stream, `x = (x + norm(y)) * scalar; h = norm(x)`, in one pass.

A program holds one row. An operand that is None drops its part of the formula.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from jgemma.triton.launch import launch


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
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * SIZE
    dx = _row(dSum + start, SIZE, BLOCK)
    if Post is not None:
        y = _row(Y + start, SIZE, BLOCK)
    if Pre is not None:
        dh, x = _row(dH + start, SIZE, BLOCK), _row(Sum + start, SIZE, BLOCK)
        dx += normalise_backward(dh, x, _row(Pre, SIZE, BLOCK) + OFFSET, SIZE, EPSILON)
    if Scalar is not None:
        dx *= tl.load(Scalar).to(tl.float32)
    if dX is not None:
        _put(dX + start, dx, SIZE, BLOCK)
    if Post is not None:
        dy = normalise_backward(dx, y, _row(Post, SIZE, BLOCK) + OFFSET, SIZE, EPSILON)
        _put(dY + start, dy, SIZE, BLOCK)


def _by_row(kernel: Any, *operands: Any, wanted: dict[str, bool], **constants: Any) -> Any:
    """The kernel's two outputs, each shaped like its first operand, or None if not `wanted`."""
    like = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
    block = triton.next_power_of_2(like.shape[-1])
    constants |= {name: None for name, want in wanted.items() if not want}
    return launch(
        kernel,
        *operands,
        outputs=tuple(like if want else None for want in wanted.values()),
        grid=(like.size // like.shape[-1],),
        warps=min(max(block // 512, 1), 16),
        SIZE=like.shape[-1],
        BLOCK=block,
        **constants,
    )


def forward(
    x: Any, y: Any, post: Any, scalar: Any, pre: Any, offset: float, epsilon: float
) -> tuple[Any, Any]:
    wanted = {"Sum": y is not None, "H": pre is not None}
    total, h = _by_row(
        norm_forward, x, y, post, scalar, pre, wanted=wanted, OFFSET=offset, EPSILON=epsilon
    )
    return x if total is None else total, h


def backward(
    d_sum: Any,
    d_h: Any,
    total: Any,
    y: Any,
    post: Any,
    scalar: Any,
    pre: Any,
    offset: float,
    epsilon: float,
) -> tuple[Any, Any]:
    """The gradients of `x` and `y`."""
    operands = (
        d_sum,
        d_h,
        None if pre is None else total,
        None if post is None else y,
        post,
        scalar,
        pre,
    )
    wanted = {"dX": pre is not None or scalar is not None, "dY": post is not None}
    dx, dy = _by_row(norm_backward, *operands, wanted=wanted, OFFSET=offset, EPSILON=epsilon)
    dx = d_sum if dx is None else dx
    return dx, dx if dy is None else dy
