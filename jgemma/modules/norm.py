"""The norm layer."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config
from jgemma.modules.weight import weight
from jgemma.ops.norm import rms_norm


class Norm(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, size: int | None = None):
        self.weight = weight(dtype, features=size or config.hidden_size)
        self.offset = config.norm_offset
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Float[Array, "*N D"]) -> Float[Array, "*N D"]:
        return rms_norm(x, self.weight.get_value(), offset=self.offset, epsilon=self.epsilon)
