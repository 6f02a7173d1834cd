"""The norm layer."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config
from jgemma.modules.weight import weight
from jgemma.ops.norm import NormStyle, Stream, add_and_norm


def norm_style(config: Config) -> NormStyle:
    return NormStyle(config.norm_offset, config.norm_epsilon)


class Norm(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, size: int | None = None):
        self.weight = weight(dtype, features=size or config.hidden_size)
        self.style = norm_style(config)

    @property
    def gain(self) -> Float[Array, "D"]:
        return self.weight.get_value()

    def __call__(self, x: Float[Array, "*N D"]) -> Float[Array, "*N D"]:
        return self.after(Stream(x))[1]

    def after(self, stream: Stream) -> tuple[Array, Array]:
        """The stream's sum, and its norm."""
        return add_and_norm(stream, self.gain, self.style)
