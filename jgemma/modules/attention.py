"""The attention layer."""

from typing import NamedTuple, Protocol, Self

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma import sharding
from jgemma.attention import Spans, attend
from jgemma.config import Config, LayerConfig
from jgemma.modules.linear import Linear
from jgemma.modules.norm import Norm, norm_style
from jgemma.ops.heads import Rotation, split_heads


class Placement(NamedTuple):
    """Where each token stands: how its heads turn, and which keys it sees."""

    rotation: Rotation
    spans: Spans


class LayerCache(Protocol):
    def attend(
        self, q: Array, k: Array, v: Array, spans: Spans, *, scale: float, softcap: float | None
    ) -> tuple[Array, Self]:
        """Store each token's key and value at `spans.end - 1`, then attend over what is stored."""


class Attention(nnx.Module):
    def __init__(self, config: Config, layer: LayerConfig, dtype: DTypeLike):
        size, embed, bias = layer.head_size, config.hidden_size, config.attention_bias
        parts = {"q_proj": layer.heads // layer.kv_heads, "k_proj": 1, "v_proj": 1}
        self.qkv = Linear(parts, dtype, bias=bias, kv_heads=layer.kv_heads, head=size, embed=embed)
        self.out = Linear({"o_proj": 1}, dtype, bias=bias, embed=embed, heads=layer.heads * size)
        self.q_norm = Norm(config, dtype, size) if config.head_norms else None
        self.k_norm = Norm(config, dtype, size) if config.head_norms else None
        self.norm_style = norm_style(config)
        self.scale = layer.attention_scale
        self.softcap = config.attention_softcap

    def __call__(
        self, x: Float[Array, "B T D"], placement: Placement, cache: LayerCache | None
    ) -> tuple[Float[Array, "B T D"], LayerCache | None]:
        gains = (self.q_norm.gain, self.k_norm.gain) if self.q_norm and self.k_norm else None
        q, k, v = split_heads(self.qkv(x), placement.rotation, gains, self.norm_style)
        if cache is None:
            k, v = sharding.all_tokens(k), sharding.all_tokens(v)
            mixed = attend(q, k, v, placement.spans, scale=self.scale, softcap=self.softcap)
        else:
            mixed, cache = cache.attend(
                q, k, v, placement.spans, scale=self.scale, softcap=self.softcap
            )
        return self.out(mixed.reshape(*x.shape[:2], -1)).reshape(x.shape), cache
