"""One layer of the decoder."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jgemma.config import Config, LayerConfig
from jgemma.modules.attention import Attention, LayerCache, Placement
from jgemma.modules.experts import Mixture
from jgemma.modules.mlp import Mlp
from jgemma.modules.norm import Norm
from jgemma.modules.per_layer import PerLayerGate
from jgemma.modules.weight import use, weight
from jgemma.ops.norm import Stream, add_and_norm


class Block(nnx.Module):
    def __init__(self, config: Config, layer: LayerConfig, dtype: DTypeLike):
        self.attention_norm = Norm(config, dtype)
        self.self_attn = Attention(config, layer, dtype)
        self.post_attention_norm = Norm(config, dtype) if config.post_norms else None
        self.mlp_norm = Norm(config, dtype)
        self.mlp = Mlp(config, layer, dtype)
        self.post_mlp_norm = Norm(config, dtype) if config.post_norms else None
        self.mixture = Mixture(config, dtype) if config.experts else None
        self.per_layer = PerLayerGate(config, dtype) if config.per_layer_size else None
        self.layer_scalar = weight(dtype, bare=True, features=1) if config.layer_scalars else None

    def __call__(
        self,
        stream: Stream,
        placement: Placement,
        cache: LayerCache | None = None,
        mlp_tile: int | None = None,
    ) -> tuple[Stream, LayerCache | None]:
        norm = self.attention_norm
        x, fused = self.self_attn.qkv.after(stream, norm.style, norm.gain)
        y, cache = self.self_attn(fused, placement, cache)
        x, y = self.mlp(joining(x, y, self.post_attention_norm), self.mlp_norm, mlp_tile)
        if self.mixture:
            y = self.mixture(x, y)
        if self.per_layer:
            x, y = self.per_layer(joining(x, y, self.post_mlp_norm), placement.per_layer)
        return self.leaving(x, y), cache

    def leaving(self, x: Array, y: Array) -> Stream:
        """The stream that the block hands on, with `y` from its last branch."""
        post = self.per_layer.post_per_layer_input_norm if self.per_layer else self.post_mlp_norm
        scalar = None if self.layer_scalar is None else use(self.layer_scalar, x.dtype, x)
        return joining(x, y, post)._replace(scalar=scalar)

    def entering(self, x: Array) -> Stream:
        """`x` in the form that a block hands on, so that every block is traced alike."""
        stream = self.leaving(x, jnp.zeros_like(x))
        return stream._replace(scalar=jax.tree.map(jnp.ones_like, stream.scalar))

    def settled(self, stream: Stream) -> Array:
        return add_and_norm(stream, None, self.mlp_norm.style)[0]


def joining(x: Array, y: Array, post: Norm | None) -> Stream:
    return Stream(x, y, post.gain if post else None)
