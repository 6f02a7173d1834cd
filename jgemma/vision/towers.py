"""Each tower is a function of its checkpoint's tensors, by their own names, and of patches.

Patches are `[N, pixels * 3]` from 0 to 1, with those of each token together. `places` holds each
one's column and row, and the first `count` are real.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jgemma.attention import Spans, attend
from jgemma.config.vision import Vision
from jgemma.ops.matmul import einsum
from jgemma.ops.norm import NormStyle, rms_norm

Weights = Mapping[str, Any]


def siglip(vision: Vision, w: Weights, patches: Array, places: Array, count: Array) -> Array:
    kernel = w["embeddings.patch_embedding.weight"].transpose(0, 2, 3, 1)
    x = einsum("ni,oi->no", (2 * patches - 1).astype(kernel.dtype), kernel.reshape(len(kernel), -1))
    table = w["embeddings.position_embedding.weight"]
    x += (
        w["embeddings.patch_embedding.bias"]
        + table[places[:, 1] * round(len(table) ** 0.5) + places[:, 0]]
    )
    norm = functools.partial(_layer_norm, epsilon=vision.epsilon)

    def layer(x: Array, w: Weights) -> Array:
        h = norm(w, "layer_norm1", x)
        q, k, v = (
            _linear(w, f"self_attn.{name}_proj", h).reshape(len(x), vision.heads, -1)
            for name in "qkv"
        )
        x += _linear(w, "self_attn.out_proj", _attend(q, k, v, count, None))
        return x + _linear(
            w, "mlp.fc2", jax.nn.gelu(_linear(w, "mlp.fc1", norm(w, "layer_norm2", x)))
        )

    x = _pooled(norm(w, "post_layernorm", _layers(layer, x, w)), vision).astype(x.dtype)
    x = rms_norm(x, w["mm_soft_emb_norm.weight"], NormStyle(1, vision.epsilon))
    return einsum("ni,io->no", x, w["mm_input_projection_weight"])


def gemma4(vision: Vision, w: Weights, patches: Array, places: Array, count: Array) -> Array:
    table, style = w["patch_embedder.position_embedding_table"], NormStyle(0, vision.epsilon)
    x = _linear(w, "patch_embedder.input_proj", (2 * patches - 1).astype(table.dtype))
    x += table[0, places[:, 0]] + table[1, places[:, 1]]

    def turned(x: Array) -> Array:
        """The first half of a head turns with the column, and the second with the row."""
        first, second = jnp.unstack(x.reshape(*x.shape[:2], 2, 2, -1), axis=3)
        rates = vision.rope_base ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
        cos, sin = (f(places[:, None, :, None] * rates) for f in (jnp.cos, jnp.sin))
        halves = [first * cos - second * sin, second * cos + first * sin]
        return jnp.stack(halves, axis=3).reshape(x.shape).astype(x.dtype)

    def layer(x: Array, w: Weights) -> Array:
        def norm(name: str, x: Array) -> Array:
            return rms_norm(x, w[f"{name}.weight"], style)

        h, size = norm("input_layernorm", x), len(w["self_attn.q_norm.weight"])
        q, k, v = (
            _clipped(w, f"self_attn.{name}_proj", h).reshape(len(x), -1, size) for name in "qkv"
        )
        q, k = turned(norm("self_attn.q_norm", q)), turned(norm("self_attn.k_norm", k))
        y = _clipped(w, "self_attn.o_proj", _attend(q, k, _unit(v, vision), count, 1.0))
        x += norm("post_attention_layernorm", y)
        h = norm("pre_feedforward_layernorm", x)
        y = jax.nn.gelu(_clipped(w, "mlp.gate_proj", h)) * _clipped(w, "mlp.up_proj", h)
        return x + norm("post_feedforward_layernorm", _clipped(w, "mlp.down_proj", y))

    pooled = _pooled(_layers(layer, x, w), vision) * x.shape[-1] ** 0.5
    if "std_bias" in w:
        pooled = (pooled - w["std_bias"]) * w["std_scale"]
    return _linear(w, "embedding_projection", _unit(pooled.astype(x.dtype), vision))


def patches(vision: Vision, w: Weights, patches: Array, places: Array, count: Array) -> Array:
    """Gemma 4 12B has no encoder: each token is one large patch."""
    table, pool = w["pos_embedding"], vision.pool
    large = patches.reshape(-1, pool, pool, vision.patch, vision.patch * 3).swapaxes(2, 3)
    x, places = large.reshape(len(large), -1).astype(table.dtype), places[:: pool**2] // pool
    x = _layer_norm(w, "patch_ln2", _linear(w, "patch_dense", _layer_norm(w, "patch_ln1", x)))
    x = _layer_norm(w, "pos_norm", x + table[places[:, 0], 0] + table[places[:, 1], 1])
    return _linear(w, "embedding_projection", _unit(x, vision))


def _layers(layer: Callable[[Array, Weights], Array], x: Array, w: Weights) -> Array:
    return jax.lax.scan(lambda x, each: (jax.checkpoint(layer)(x, each), None), x, w["layers"])[0]


def _linear(w: Weights, name: str, x: Array) -> Array:
    y = einsum("ni,oi->no", x, w[f"{name}.weight"]) + w.get(f"{name}.bias", 0)
    if f"{(part := name.removesuffix('.linear'))}.a" not in w:
        return y
    a, b = (w[f"{part}.{half}"].astype(x.dtype) for half in "ab")
    return y + einsum("nr,ro->no", einsum("ni,ri->nr", x, a), b)


def _clipped(w: Weights, name: str, x: Array) -> Array:
    x = jnp.clip(x, w.get(f"{name}.input_min"), w.get(f"{name}.input_max"))
    y = _linear(w, f"{name}.linear", x)
    return jnp.clip(y, w.get(f"{name}.output_min"), w.get(f"{name}.output_max"))


def _layer_norm(w: Weights, name: str, x: Array, epsilon: float = 1e-5) -> Array:
    centred = x - x.mean(-1, jnp.float32, keepdims=True)
    unit = centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + epsilon)
    return (unit * w[f"{name}.weight"] + w[f"{name}.bias"]).astype(x.dtype)


def _unit(x: Array, vision: Vision) -> Array:
    return rms_norm(x, jnp.ones(x.shape[-1]), NormStyle(0, vision.epsilon))


def _attend(q: Array, k: Array, v: Array, count: Array, scale: float | None) -> Array:
    start = jnp.zeros((1, len(q)), jnp.int32)
    return attend(q[None], k[None], v[None], Spans(start, start + count), scale=scale).reshape(
        len(q), -1
    )


def _pooled(x: Array, vision: Vision) -> Array:
    return x.reshape(-1, vision.pool**2, x.shape[-1]).mean(1, jnp.float32)
