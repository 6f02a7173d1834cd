"""Random weights in real shapes, for tests and benchmarks."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jgemma.config import Config
from jgemma.modules.decoder import Decoder
from jgemma.modules.quantize import quantized
from jgemma.ops.quantized import Quantized
from jgemma.ops.quantized import quantize as _quantize


def random_decoder(
    config: Config, dtype: DTypeLike, seed: int = 0, std: float = 0.02, quantize: str | None = None
) -> Decoder:
    """A decoder whose weights are drawn on the device, and quantised one by one."""
    shapes = quantized(Decoder(config, dtype), quantize)
    leaves, structure = jax.tree.flatten_with_path(shapes, lambda x: isinstance(x, Quantized))
    drawn = []
    for index, (path, leaf) in enumerate(leaves):
        mean = 1 - config.norm_offset if "norm" in jax.tree_util.keystr(path) else 0.0
        values = _draw(seed, index, mean, std, leaf.shape, leaf.dtype)
        drawn.append(_quantize(values, leaf.kind) if isinstance(leaf, Quantized) else values)
    return jax.tree.unflatten(structure, drawn)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _draw(
    seed: int, index: int, mean: float, std: float, shape: tuple[int, ...], dtype: DTypeLike
) -> jax.Array:
    key = jax.random.fold_in(jax.random.key(seed), index)
    return (mean + std * jax.random.normal(key, shape, jnp.float32)).astype(dtype)
