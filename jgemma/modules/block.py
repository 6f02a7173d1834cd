"""One layer of the decoder."""

from typing import Any, NamedTuple

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config, LayerConfig
from jgemma.modules.attention import Attention, LayerCache, Placement
from jgemma.modules.experts import Mixture
from jgemma.modules.mlp import Mlp
from jgemma.modules.norm import Norm
from jgemma.modules.per_layer import PerLayerGate
from jgemma.modules.weight import use, weight
from jgemma.ops.norm import add_and_norm


class Stream(NamedTuple):
    x: Float[Array, "B T D"]
    normed: Any = None
    """`x` through the next norm, if the block before applied it."""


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
        following: Norm | None = None,
        cache: LayerCache | None = None,
        mlp_tile: int | None = None,
    ) -> tuple[Stream, LayerCache | None]:
        """`following` is the next norm, which costs less here, in the same pass as the last sum."""
        x, h = stream
        if h is None:
            x, h = self._join(x, None, None, self.attention_norm)
        y, cache = self.self_attn(h, placement, cache)
        x, h = self._join(x, y, self.post_attention_norm, self.mlp_norm)
        post = self.post_mlp_norm
        y = self.mlp(h, mlp_tile)
        if self.mixture:
            y = self.mixture(x, y)
        if self.per_layer:
            x, _ = self._join(x, y, post, None)
            y, post = (
                self.per_layer(x, placement.per_layer),
                self.per_layer.post_per_layer_input_norm,
            )
        if self.layer_scalar is not None:
            x = self._join(x, y, post, None)[0] * use(self.layer_scalar, x.dtype, x)
            return Stream(x, following and following(x)), cache
        return Stream(*self._join(x, y, post, following)), cache

    def _join(
        self, x: Array, y: Array | None, post: Norm | None, pre: Norm | None
    ) -> tuple[Array, Array]:
        """Add a branch's output to the stream, and normalise the stream for the next branch."""
        post_gain, pre_gain = (None if norm is None else norm.gain for norm in (post, pre))
        return add_and_norm(x, y, post_gain, pre_gain, self.mlp_norm.style)
