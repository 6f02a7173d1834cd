"""Log-probabilities of labels, without the logits ever existing whole."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgemma import backend
from jgemma.ops.matmul import einsum

# Rows of logits that exist at once. A CPU gains little from more; a GPU needs them to stay busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 128, 2048


def softcapped(logits: Array, softcap: float | None) -> Array:
    logits = logits.astype(jnp.float32)
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def log_probs(
    hidden: Float[Array, "*N D"],
    head: Float[Array, "V D"],
    labels: Int[Array, "*N"],
    *,
    softcap: float | None = None,
    chunk: int | None = None,
) -> Float[Array, "*N"]:
    """The log-probability of each label, in float32; zero where the label is negative.

    The work grows with the number of labels, not of positions. When only `hidden` is
    differentiated, each token's gradient is made in the same pass as its value.
    """
    chunk = chunk or (_CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK)
    flat = hidden.reshape(labels.size, -1)
    return _log_probs(flat, head, labels.ravel(), softcap, min(chunk, labels.size)).reshape(
        labels.shape
    )


def label_terms(logits: Array, labels: Array, softcap: float | None, slopes: bool) -> Any:
    """Each label's log-probability, and its gradient to the raw logits as `scales * slopes`."""

    def kernel(logits: Array, labels: Array) -> Any:
        from jgemma.triton import loss

        return loss.label_terms(logits, labels, softcap, slopes)

    return backend.choose(
        logits,
        labels,
        triton=kernel if logits.dtype == jnp.bfloat16 else None,
        xla=functools.partial(definition, softcap=softcap, slopes=slopes),
    )


def definition(logits: Array, labels: Array, softcap: float | None, slopes: bool) -> Any:
    capped = softcapped(logits, softcap)
    total = jax.nn.logsumexp(capped, axis=-1, keepdims=True)
    picked = softcapped(jnp.take_along_axis(logits, labels[:, None], axis=-1), softcap)
    slope = (jnp.arange(logits.shape[-1]) == labels[:, None]) - jnp.exp(capped - total)
    if softcap is not None:
        slope *= 1 - jnp.square(capped / softcap)
    values = (picked - total)[:, 0]
    return values, jnp.ones_like(values), slope.astype(logits.dtype) if slopes else None


def _sweep(
    hidden: Array,
    head: Array,
    labels: Array,
    softcap: float | None,
    chunk: int,
    *,
    slopes: bool = False,
    cotangent: Array | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """Values; with `slopes`, their gradients to `hidden`; with `cotangent`, the one to `head`."""
    size = labels.size
    # The scored rows first. The rest point past the end, where reads give zero and writes vanish.
    (order,) = jnp.nonzero(labels >= 0, size=size + -size % chunk, fill_value=size)

    def visit(index: Array, carry: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
        values, to_hidden, to_head = carry
        rows = jax.lax.dynamic_slice_in_dim(order, index * chunk, chunk)

        def gather(array: Array) -> Array:
            return array.at[rows].get(mode="fill", fill_value=0)

        states = gather(hidden)
        logits = einsum("nd,vd->nv", states, head)
        value, scale, slope = label_terms(logits, gather(labels), softcap, slopes)
        if slopes:
            rise = einsum("nv,vd->nd", slope, head, jnp.float32) * scale[:, None]
            to_hidden = to_hidden.at[rows].set(rise.astype(hidden.dtype), mode="drop")
        if cotangent is not None:
            weighted = (states * (scale * gather(cotangent))[:, None]).astype(states.dtype)
            to_head += einsum("nv,nd->vd", slope, weighted, jnp.float32)
        return values.at[rows].set(value, mode="drop"), to_hidden, to_head

    start = (
        jnp.zeros(size, jnp.float32),
        jnp.zeros_like(hidden) if slopes else None,
        None if cotangent is None else jnp.zeros(head.shape, jnp.float32),
    )
    return jax.lax.fori_loop(0, (jnp.sum(labels >= 0) + chunk - 1) // chunk, visit, start)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _log_probs(hidden: Array, head: Array, labels: Array, softcap: Any, chunk: int) -> Array:
    return _sweep(hidden, head, labels, softcap, chunk)[0]


def _forward(hidden: Any, head: Any, labels: Any, softcap: Any, chunk: int) -> tuple[Array, Any]:
    inputs = hidden.value, head.value, labels.value
    values, slopes, _ = _sweep(*inputs, softcap, chunk, slopes=not head.perturbed)
    # The head's gradient sums over tokens, so it has to wait for their cotangents.
    return values, (slopes, inputs if head.perturbed else None)


def _backward(softcap: Any, chunk: int, saved: Any, cotangent: Array) -> tuple[Any, Any, None]:
    (slopes, inputs), to_head = saved, None
    if inputs is not None:
        hidden, head, labels = inputs
        _, slopes, total = _sweep(
            hidden, head, labels, softcap, chunk, slopes=True, cotangent=cotangent
        )
        to_head = jnp.asarray(total, head.dtype)
    return (slopes * cotangent[:, None]).astype(slopes.dtype), to_head, None


_log_probs.defvjp(_forward, _backward, symbolic_zeros=True)
