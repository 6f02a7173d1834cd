"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def rms_norm(
    x: Float[Array, "*N D"], weight: Float[Array, "D"], *, offset: float, epsilon: float
) -> Float[Array, "*N D"]:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (wide * (offset + weight.astype(jnp.float32))).astype(x.dtype)
