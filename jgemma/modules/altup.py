"""Gemma 3n's residual streams.

There are several, `[B, T, streams, D]`. A block predicts them all, computes the first, and
corrects the rest by how wrong its prediction was (AltUp). A low-rank branch joins attention's
(LAuReL).
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config, LayerConfig
from jgemma.modules.attention import LayerCache, Placement
from jgemma.modules.block import Block, joining
from jgemma.modules.linear import dense_layer
from jgemma.modules.norm import Norm
from jgemma.modules.weight import use, weight
from jgemma.ops.norm import Stream
from jgemma.ops.streams import mixed

Streams = Float[Array, "B T S D"]


class StreamProjections(nnx.Module):
    """Between the one stream outside the blocks and the several inside."""

    def __init__(self, config: Config, dtype: DTypeLike):
        size = config.hidden_size
        self.altup_projections, self.altup_unembed_projections = (
            nnx.List([dense_layer(str(n), dtype, size, size) for n in range(config.streams - 1)])
            for _ in range(2)
        )

    def spread(self, x: Float[Array, "B T D"]) -> Streams:
        others = (_as_large(project(x)[..., 0, :], x) for project in self.altup_projections)
        return jnp.stack([x, *others], axis=2)

    def join(self, streams: Streams) -> Float[Array, "B T D"]:
        first, *rest = jnp.unstack(streams, axis=2)
        pairs = zip(self.altup_unembed_projections, rest, strict=True)
        others = (_as_large(project(x)[..., 0, :], first) for project, x in pairs)
        return jnp.stack([first, *others]).mean(0)


def _as_large(x: Array, like: Array) -> Array:
    ours, theirs = (jnp.square(y.astype(jnp.float32)).mean(-1, keepdims=True) for y in (x, like))
    # Padding may be all zeros, where a square root has no gradient.
    return (x * jnp.sqrt(jnp.maximum(theirs, 1e-30) / jnp.maximum(ours, 1e-5))).astype(x.dtype)


class AltUp(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike):
        size, streams = config.hidden_size, config.streams
        self.correct_output_scale = weight(dtype, bare=True, features=size)
        self.router_norm = Norm(config, dtype)
        self.router = dense_layer("modality_router", dtype, size, streams)
        self.prediction = dense_layer("prediction_coefs", dtype, streams, streams**2)
        self.correction = dense_layer("correction_coefs", dtype, streams, streams)

    def _route(self, stream: Stream) -> tuple[Array, Array]:
        """The stream's sum, and the few numbers from which its coefficients are made."""
        x, scores = self.router.after(stream, self.router_norm.style, self.router_norm.gain)
        return x, jnp.tanh(scores[..., 0, :] / x.shape[-1])

    def predict(self, streams: Streams) -> Float[Array, "B T S S"]:
        """Each stream's prediction, as its shares of them all."""
        mix = self.prediction(self._route(Stream(streams[:, :, 0]))[1])
        return jnp.eye(streams.shape[2]) + mix.reshape(*streams.shape[:3], -1)

    def correct(self, stream: Stream) -> tuple[Array, Float[Array, "B T S 1"]]:
        """What the block computed, and how much of the first stream's error each one takes."""
        computed, route = self._route(stream)
        return computed, self.correction(route).mT.astype(jnp.float32) + 1


class Laurel(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike):
        sizes = config.hidden_size, config.laurel_rank
        self.left = dense_layer("linear_left", dtype, *sizes)
        self.right = dense_layer("linear_right", dtype, *reversed(sizes))
        self.post_laurel_norm = Norm(config, dtype)

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return x + self.post_laurel_norm(self.right(self.left(x)[..., 0, :])[..., 0, :])


class AltUpBlock(Block):
    def __init__(self, config: Config, layer: LayerConfig, dtype: DTypeLike):
        super().__init__(config, layer, dtype)
        self.altup = AltUp(config, dtype)
        self.laurel = Laurel(config, dtype)

    def __call__(
        self,
        stream: Stream,
        placement: Placement,
        cache: LayerCache | None = None,
        mlp_tile: int | None = None,
    ) -> tuple[Stream, Any]:
        assert self.per_layer is not None
        streams, shares = stream.x, self.altup.predict(stream.x)
        guess = mixed(shares[:, :, :1], streams)[:, :, 0]
        _, h = self.attention_norm.after(Stream(guess))
        y, cache = self.self_attn(self.self_attn.qkv(h), placement, cache)
        attended = joining(guess + self.laurel(h), y, self.post_attention_norm)
        halved = attended._replace(scalar=jnp.full(1, 0.5**0.5, guess.dtype))
        x, taken = self.altup.correct(
            joining(*self.mlp(halved, self.mlp_norm, mlp_tile), self.post_mlp_norm)
        )
        error = x - guess
        first = guess + taken[:, :, 0] * error
        first *= use(self.altup.correct_output_scale, x.dtype, x)
        _, y = self.per_layer(Stream(first.astype(x.dtype)), placement.per_layer)
        y = self.per_layer.post_per_layer_input_norm(y)
        later = jnp.ones_like(taken).at[:, :, 0].set(0)
        return Stream(mixed(jnp.concatenate([shares, taken, later], -1), streams, error, y)), cache

    def entering(self, x: Array) -> Stream:
        return Stream(x)
