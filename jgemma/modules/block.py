"""One layer of the decoder."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config, LayerConfig
from jgemma.modules.attention import Attention, LayerCache, Placement
from jgemma.modules.mlp import Mlp
from jgemma.modules.norm import Norm


class Block(nnx.Module):
    def __init__(self, config: Config, layer: LayerConfig, dtype: DTypeLike):
        self.attention_norm = Norm(config, dtype)
        self.self_attn = Attention(config, layer, dtype)
        self.post_attention_norm = Norm(config, dtype) if config.post_norms else None
        self.mlp_norm = Norm(config, dtype)
        self.mlp = Mlp(config, layer, dtype)
        self.post_mlp_norm = Norm(config, dtype) if config.post_norms else None

    def __call__(
        self, x: Float[Array, "B T D"], placement: Placement, cache: LayerCache | None = None
    ) -> tuple[Float[Array, "B T D"], LayerCache | None]:
        y, cache = self.self_attn(self.attention_norm(x), placement, cache)
        x += y if self.post_attention_norm is None else self.post_attention_norm(y)
        y = self.mlp(self.mlp_norm(x))
        x += y if self.post_mlp_norm is None else self.post_mlp_norm(y)
        return x, cache
