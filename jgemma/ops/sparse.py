"""Gemma 3n's gate, which keeps only what stands out in its row."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgemma import sharding


@functools.partial(jax.checkpoint, static_argnums=(0, 1))
def sparse_gate(cutoff: float, is_split: bool, wide: Float[Array, "*N 2 F"]) -> Array:
    """`is_split` says that each device of the tensor axis has a part of every row."""

    def mean(values: Array) -> Array:
        local = values.mean(-1, keepdims=True)
        return sharding.total(local, "tensor") / sharding.size("tensor") if is_split else local

    gate, up = jnp.unstack(wide, axis=-2)
    centred = gate.astype(jnp.float32) - mean(gate.astype(jnp.float32))
    kept = jax.nn.relu(centred - jnp.sqrt(mean(centred**2) + 1e-30) * cutoff)
    return (jax.nn.gelu(kept) * up).astype(wide.dtype)
