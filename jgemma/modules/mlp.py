"""The MLP layer."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config, LayerConfig
from jgemma.modules.linear import Linear
from jgemma.modules.tiling import tiled
from jgemma.ops.linear import Projection
from jgemma.ops.mlp import gated_mlp


class Mlp(nnx.Module):
    def __init__(self, config: Config, layer: LayerConfig, dtype: DTypeLike):
        width, embed, bias = layer.mlp_size, config.hidden_size, config.mlp_bias
        self.gate_up = Linear(
            {"gate_proj": 1, "up_proj": 1}, dtype, bias=bias, mlp=width, embed=embed
        )
        self.down = Linear({"down_proj": 1}, dtype, bias=bias, embed=embed, mlp=width)
        self.activation = config.activation

    def __call__(self, x: Float[Array, "B T D"], tile: int | None = None) -> Float[Array, "B T D"]:
        activation, projections = (
            self.activation,
            (self.gate_up.projection(x), self.down.projection(x)),
        )

        def mlp(rows: Array, pair: tuple[Projection, Projection]) -> Array:
            return gated_mlp(rows, pair[0], pair[1], activation)

        y = tiled(mlp, x.reshape(-1, x.shape[-1]), projections, tile)
        return self.down.summed(y).reshape(x.shape)
