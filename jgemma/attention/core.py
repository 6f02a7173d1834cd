"""`attend`: the checks, the padding and the gradient rule that every kernel shares."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jgemma.attention import xla
from jgemma.attention.spans import Spans
from jgemma.errors import JGemmaError


def attend(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv D"],
    spans: Spans,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    ring: bool = False,
    return_lse: bool = False,
) -> Any:
    """Softmax attention in which each query sees the keys of its span; an empty span gives zero.

    Args:
        scale: Multiplies `q . k`. The default is `D ** -0.5`.
        softcap: Bounds each score as `softcap * tanh(score / softcap)`.
        ring: Position `p` is in key slot `p % S`, and no span is longer than `S`. Forward only.
        return_lse: Also return the float32 log-sum-exp of the scores, `[B, T, H]`, which joins the
            results of two runs of keys. It is differentiable, and -1e30 for an empty span.

    Returns:
        `[B, T, H, D]`, in the type of `q`. The output and the log-sum-exp carry the checkpoint name
        "attention": a `jax.checkpoint` policy that saves it never runs the forward pass twice.
    """
    _check(q, k, v, spans, softcap)
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    out, lse = _attend(q, k, v, *spans, scale, softcap and float(softcap), ring)
    return (out, lse.swapaxes(1, 2)) if return_lse else out


def _check(q: Array, k: Array, v: Array, spans: Spans, softcap: float | None) -> None:
    shapes = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise JGemmaError(f"attend takes q [B, T, H, D], and k and v [B, S, Hkv, D]; {shapes}.")
    if 0 in q.shape + k.shape:
        raise JGemmaError(f"attend takes no empty arrays; {shapes}.")
    if q.shape[2] % k.shape[2]:
        raise JGemmaError(f"The query heads must be a multiple of the key heads; {shapes}.")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise JGemmaError(
            f"q, k and v must have one floating-point type; got {q.dtype}, {k.dtype} and {v.dtype}."
        )
    for name, x in zip(Spans._fields, spans, strict=True):
        if x.shape != q.shape[:2] or not jnp.issubdtype(x.dtype, jnp.integer):
            raise JGemmaError(
                f"spans.{name} must be integers of shape {q.shape[:2]}; got {x.dtype} {x.shape}."
            )
    if softcap is not None and not softcap > 0:
        raise JGemmaError(f"softcap must be positive, or None for no cap; got {softcap}.")


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7))
def _attend(q, k, v, start, end, scale, softcap, ring):
    return _forward(q, k, v, start, end, scale, softcap, ring)


def _attend_fwd(q, k, v, start, end, scale, softcap, ring):
    if ring:
        raise JGemmaError("attend has no gradient with ring=True; train on keys in their order.")
    out, lse = checkpoint_name(_forward(q, k, v, start, end, scale, softcap, ring), "attention")
    return (out, lse), (q, k, v, start, end, out, lse)


def _attend_bwd(scale, softcap, ring, residuals, cotangents):
    return *_backward(*residuals, *cotangents, scale, softcap), None, None


_attend.defvjp(_attend_fwd, _attend_bwd)


def _pad(x, multiple, axis=1):
    return jnp.pad(x, [(0, -n % multiple if i == axis else 0) for i, n in enumerate(x.shape)])


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _forward(q, k, v, start, end, scale, softcap, ring):
    T, S = q.shape[1], k.shape[1]
    start, end = jnp.maximum(start, 0), end if ring else jnp.minimum(end, S)
    q, start, end = (_pad(x, xla.multiple(T)) for x in (q, start, end))
    k, v = (_pad(x, xla.multiple(S)) for x in (k, v))
    out, lse = xla.forward(q, k, v, start, end, scale=scale, softcap=softcap, ring=S * ring)
    return out[:, :T], lse[..., :T]


@functools.partial(jax.jit, static_argnums=(9, 10))
def _backward(q, k, v, start, end, out, lse, d_out, d_lse, scale, softcap):
    T, S = q.shape[1], k.shape[1]
    start, end = jnp.maximum(start, 0), jnp.minimum(end, S)
    q, start, end, out, d_out = (_pad(x, xla.multiple(T)) for x in (q, start, end, out, d_out))
    lse, d_lse = (_pad(x, xla.multiple(T), 2) for x in (lse, d_lse))
    k, v = (_pad(x, xla.multiple(S)) for x in (k, v))
    dq, dk, dv = xla.backward(
        q, k, v, start, end, out, lse, d_out, d_lse, scale=scale, softcap=softcap
    )
    return dq[:, :T], dk[:, :S], dv[:, :S]
