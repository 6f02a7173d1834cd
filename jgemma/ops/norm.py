"""Root-mean-square normalisation, and the residual sum that goes with it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgemma import backend

Gain = Float[Array, "D"] | None


class NormStyle(NamedTuple):
    offset: float
    """A norm scales by this plus its weight."""
    epsilon: float


def rms_norm(x: Float[Array, "*N D"], gain: Gain, style: NormStyle) -> Float[Array, "*N D"]:
    """Computed in float32. With no `gain` there is no norm."""
    if gain is None:
        return x
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + style.epsilon)
    return (wide * (style.offset + gain.astype(jnp.float32))).astype(x.dtype)


class Stream(NamedTuple):
    """`(x + rms_norm(y, post)) * scalar`. The sum waits for the next norm, whose pass makes it."""

    x: Float[Array, "*N D"]
    y: Any = None
    post: Gain = None
    scalar: Any = None
    """A constant, which needs a `y`."""


def add_and_norm(stream: Stream, pre: Gain, style: NormStyle) -> tuple[Float[Array, "*N D"], Any]:
    """The stream's sum, and that normalised by `pre` (None if `pre` is)."""
    fits = stream.x.dtype == jnp.bfloat16 and (stream.post is not None or pre is not None)
    return backend.choose(
        stream,
        pre,
        triton=functools.partial(_fused, style) if fits else None,
        xla=functools.partial(definition, style),
    )


def definition(style: NormStyle, stream: Stream, pre: Gain) -> tuple[Array, Any]:
    norm = jax.checkpoint(rms_norm, static_argnums=2)  # Or its float32 steps would all be kept.
    x, y, post, scalar = stream
    x = x if y is None else x + norm(y, post, style)
    x = x if scalar is None else x * jax.lax.stop_gradient(scalar)
    return x, None if pre is None else norm(x, pre, style)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(style: NormStyle, stream: Stream, pre: Gain) -> tuple[Array, Any]:
    from jgemma.triton import norm

    return norm.forward(*stream, pre, *style)


def _forward(style: NormStyle, stream: Stream, pre: Gain) -> tuple[Any, Any]:
    total, h = _fused.fun(style, stream, pre)
    return (total, h), (stream._replace(x=total), pre)


def _backward(style: NormStyle, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    from jgemma.triton import norm

    ((total, y, post, scalar), pre), (d_total, d_h) = saved, cotangents
    dx, dy = norm.backward(d_total, d_h, total, y, post, scalar, pre, *style)

    def to_gain(x: Array, gain: Gain, d_out: Array) -> Gain:
        """Left to XLA, which drops it when the gain is frozen."""
        if gain is None:
            return None
        return jax.vjp(lambda gain: rms_norm(x, gain, style), gain)[1](d_out)[0]

    return Stream(dx, None if y is None else dy, to_gain(y, post, dx)), to_gain(total, pre, d_h)


_fused.defvjp(_forward, _backward)
