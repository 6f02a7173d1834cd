"""A head that scores classes, or gives one number."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jgemma.ops.matmul import einsum


class Classifier(nnx.Module):
    """One label is regression. Like an adapter, it is trained and is no part of the base."""

    def __init__(self, labels: Sequence[str], weight: Float[Array, "C D"]):
        self.labels = tuple(labels)
        self.weight = nnx.LoRAParam(weight)

    def __call__(self, hidden: Float[Array, "*N D"]) -> Float[Array, "*N C"]:
        return einsum("...d,cd->...c", hidden.astype(jnp.float32), self.weight.get_value())
