"""One layer of the decoder."""

from typing import Any, NamedTuple

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config, LayerConfig
from jgemma.modules.attention import Attention, LayerCache, Placement
from jgemma.modules.mlp import Mlp
from jgemma.modules.norm import Norm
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
        return Stream(*self._join(x, self.mlp(h, mlp_tile), self.post_mlp_norm, following)), cache

    def _join(
        self, x: Array, y: Array | None, post: Norm | None, pre: Norm | None
    ) -> tuple[Array, Array]:
        """Add a branch's output to the stream, and normalise the stream for the next branch."""
        post_gain, pre_gain = (None if norm is None else norm.gain for norm in (post, pre))
        return add_and_norm(x, y, post_gain, pre_gain, self.mlp_norm.style)
