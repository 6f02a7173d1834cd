"""The MLP layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma import sharding
from jgemma.config import Config, LayerConfig
from jgemma.modules.linear import Linear
from jgemma.modules.tiling import tiled
from jgemma.ops.linear import Projection, project
from jgemma.ops.mlp import gated_mlp


class Mlp(nnx.Module):
    def __init__(self, config: Config, layer: LayerConfig, dtype: DTypeLike):
        width, embed, bias = layer.mlp_size, config.hidden_size, config.mlp_bias
        self.gate_up = Linear(
            {"gate_proj": 1, "up_proj": 1}, dtype, bias=bias, mlp=width, embed=embed
        )
        self.down = Linear({"down_proj": 1}, dtype, bias=bias, embed=embed, mlp=width)
        self.width = width
        self.activation, self.cutoff = config.activation, layer.sparsity_cutoff

    def __call__(self, x: Float[Array, "B T D"], tile: int | None = None) -> Float[Array, "B T D"]:
        activation, projections = (
            self.activation,
            (self.gate_up.projection(x), self.down.projection(x)),
        )
        cutoff, is_split, width = self.cutoff, "tensor" in self.down.weight.split, self.width

        def mlp(rows: Array, pair: tuple[Projection, Projection]) -> Array:
            if cutoff is None:
                return gated_mlp(rows, pair[0], pair[1], activation)
            hidden = jax.checkpoint(sparse_gate)(project(rows, pair[0]))
            return project(hidden, pair[1])[:, 0]

        def sparse_gate(wide: Float[Array, "N 2 F"]) -> Float[Array, "N F"]:
            gate = wide[:, 0].astype(jnp.float32)
            centred = gate - mean(gate)
            kept = jax.nn.relu(centred - jnp.sqrt(mean(centred**2) + 1e-30) * cutoff)
            return (jax.nn.gelu(kept) * wide[:, 1]).astype(wide.dtype)

        def mean(values: Array) -> Array:
            total = values.sum(-1, keepdims=True)
            return (sharding.total(total, "tensor") if is_split else total) / width

        y = tiled(mlp, x.reshape(-1, x.shape[-1]), projections, tile)
        return self.down.summed(y).reshape(x.shape)
