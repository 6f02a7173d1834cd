"""The MLP layer."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma import sharding
from jgemma.config import Config, LayerConfig
from jgemma.modules.linear import Linear
from jgemma.modules.norm import Norm
from jgemma.modules.tiling import tiled
from jgemma.ops.linear import Projection, project
from jgemma.ops.mlp import gated_mlp
from jgemma.ops.norm import Stream
from jgemma.ops.vector import is_one_token


class Mlp(nnx.Module):
    def __init__(self, config: Config, layer: LayerConfig, dtype: DTypeLike):
        width, embed, bias = layer.mlp_size, config.hidden_size, config.mlp_bias
        self.gate_up = Linear(
            {"gate_proj": 1, "up_proj": 1}, dtype, bias=bias, mlp=width, embed=embed
        )
        self.down = Linear({"down_proj": 1}, dtype, bias=bias, embed=embed, mlp=width)
        self.activation, self.cutoff = config.activation, layer.sparsity_cutoff

    def __call__(self, stream: Stream, norm: Norm, tile: int | None = None) -> tuple[Array, Array]:
        """The stream's sum, and the output for its norm."""
        if self.cutoff is None and is_one_token(stream.x):
            x, hidden = self.gate_up.after(stream, norm.style, norm.gain, self.activation)
            return x, self.down(hidden).reshape(x.shape)
        x, h = norm.after(stream)
        if self.cutoff is None:
            mlp = functools.partial(_dense, self.activation)
        else:
            mlp = functools.partial(_sparse, self.cutoff, "tensor" in self.down.weight.split)
        projections = self.gate_up.projection(h), self.down.projection(h)
        y = tiled(mlp, h.reshape(-1, x.shape[-1]), projections, tile)
        return x, self.down.summed(y).reshape(x.shape)


def _dense(activation: str, x: Array, pair: tuple[Projection, Projection]) -> Array:
    return gated_mlp(x, pair[0], pair[1], activation)


def _sparse(cutoff: float, is_split: bool, x: Array, pair: tuple[Projection, Projection]) -> Array:
    def mean(values: Array) -> Array:
        local = values.mean(-1, keepdims=True)
        return sharding.total(local, "tensor") / sharding.size("tensor") if is_split else local

    @jax.checkpoint
    def gated(wide: Float[Array, "N 2 F"]) -> Float[Array, "N F"]:
        gate = wide[:, 0].astype(jnp.float32)
        centred = gate - mean(gate)
        kept = jax.nn.relu(centred - jnp.sqrt(mean(centred**2) + 1e-30) * cutoff)
        return (jax.nn.gelu(kept) * wide[:, 1]).astype(wide.dtype)

    return project(gated(project(x, pair[0])), pair[1])[:, 0]
