"""The angles of rotary position embedding."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jgemma.config import Rope
from jgemma.ops.heads import Rotation


def rotation(rope: Rope, positions: Int[Array, "B T"], lengths: Int[Array, "B #T"]) -> Rotation:
    """`lengths` is that of each token's own sequence, on which dynamic and LongRoPE depend."""
    frequencies = jnp.asarray(rope.frequencies, jnp.float32)
    lengths = lengths[..., None]
    if rope.long_frequencies is not None:
        long = jnp.asarray(rope.long_frequencies, jnp.float32)
        frequencies = jnp.where(lengths > rope.trained_length, long, frequencies)
    if rope.dynamic_factor is not None:
        growth = 1 + rope.dynamic_factor * jnp.maximum(lengths / rope.trained_length - 1, 0)
        frequencies /= growth ** jnp.linspace(0, 1, len(rope.frequencies))
    angles = positions[..., None].astype(jnp.float32) * frequencies
    return Rotation(jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude)
