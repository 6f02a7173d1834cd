"""The gated MLP."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgemma.ops.linear import Projection, project

ACTIVATIONS = {"gelu": jax.nn.gelu, "silu": jax.nn.silu}


def gated_mlp(
    x: Float[Array, "*N D"], gate_up: Projection, down: Projection, activation: str
) -> Float[Array, "*N D"]:
    """`gate_up` has outputs `[2, F]`, and `down` has outputs `[D]`."""
    gate, up = jnp.unstack(project(x, gate_up).astype(jnp.float32), axis=-2)
    return project((ACTIVATIONS[activation](gate) * up).astype(x.dtype), down)
