"""Per-layer embeddings: each token brings a small input of its own to every layer."""

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgemma.config import Config
from jgemma.modules import table
from jgemma.modules.linear import dense_layer
from jgemma.modules.norm import Norm
from jgemma.modules.weight import weight
from jgemma.ops.norm import Stream


class PerLayerEmbedding(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike):
        self.size, total = config.per_layer_size, config.per_layer_size * len(config.layers)
        self.embed_tokens_per_layer = weight(dtype, vocab=config.per_layer_vocab_size, embed=total)
        self.project = dense_layer("per_layer_model_projection", dtype, config.hidden_size, total)
        self.per_layer_projection_norm = Norm(config, dtype, self.size)
        self.vocab_size = config.per_layer_vocab_size

    def __call__(self, x: Float[Array, "B T D"], tokens: Int[Array, "B T"]) -> tuple[Array, ...]:
        """One `[B, T, size]` for each layer. A token with no row in the table uses the first."""
        shape, rounded = (*tokens.shape, -1, self.size), x.dtype.type
        tokens = tokens * ((tokens >= 0) & (tokens < self.vocab_size))
        rows = self.embed_tokens_per_layer
        if jax.typeof(rows.get_value()).memory_space == jax.memory.Space.Host and rows.split == (
            None,
            None,
        ):
            own = table.look_up_on_host(rows.get_value(), tokens).astype(x.dtype)
        else:
            own = table.look_up(rows, tokens, x.dtype)
        own *= rounded(self.size**0.5)
        projected = self.project(x).reshape(shape) * rounded(x.shape[-1] ** -0.5)
        joined = (self.per_layer_projection_norm(projected) + own.reshape(shape)) * rounded(
            0.5**0.5
        )
        return jax.numpy.unstack(joined, axis=2)


class PerLayerGate(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike):
        sizes = config.hidden_size, config.per_layer_size
        self.gate = dense_layer("per_layer_input_gate", dtype, *sizes)
        self.project = dense_layer("per_layer_projection", dtype, *reversed(sizes))
        self.post_per_layer_input_norm = Norm(config, dtype)

    def __call__(self, stream: Stream, given: Float[Array, "B T size"]) -> tuple[Array, Array]:
        """The stream's sum, and what joins it through `post_per_layer_input_norm`."""
        x, gate = self.gate.after(stream, style=self.post_per_layer_input_norm.style)
        return x, self.project(jax.nn.gelu(gate[..., 0, :]) * given)[..., 0, :]
