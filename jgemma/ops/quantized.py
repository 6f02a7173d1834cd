"""Frozen weights in fewer bits: small codes, and a scale for each block along the input axis."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

KINDS = ("nf4", "int8", "fp8")
FP8 = jnp.float8_e4m3fn

# The 4-bit NormalFloat of QLoRA (Dettmers et al., 2023), as bitsandbytes stores it.
NF4_BLOCK = 64
NF4_VALUES = np.array(
    [
        [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453],
        [-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0],
        [0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224],
        [0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0],
    ],
    np.float32,
).ravel()
_LARGEST_CODE = {"nf4": 1.0, "int8": 127.0, "fp8": 448.0}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """It stands in for an array of `shape` and `dtype`."""

    codes: Shaped[Array, "*Out codes"]
    """For NF4, two to a byte, the first in the high bits."""
    scales: Float[Array, "*Out blocks"]
    """For int8, a block is a row. Fp8 has range enough for one scale, whose axes are all 1."""
    kind: str = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.kind == "nf4" else 1)

    @property
    def ndim(self) -> int:
        return self.codes.ndim


@functools.partial(jax.jit, static_argnames="kind")
def quantize(weight: Float[Array, "*Out In"], kind: str) -> Quantized:
    """Round to the nearest code, with each block's largest value at the end of the range."""
    *rows, inputs = weight.shape
    shapes = {
        "nf4": (*rows, -1, math.gcd(inputs, NF4_BLOCK)),
        "int8": (*rows, 1, inputs),
        "fp8": (*[1] * weight.ndim, -1),
    }
    blocks = weight.astype(jnp.float32).reshape(shapes[kind])
    scales = jnp.abs(blocks).max(axis=-1, keepdims=True) / _LARGEST_CODE[kind]
    scaled = (blocks * jnp.where(scales > 0, 1 / scales, 0)).reshape(weight.shape)
    if kind == "nf4":
        bounds = [(low + high) / 2 for low, high in itertools.pairwise(NF4_VALUES)]
        indices: Any = sum((scaled > bound).astype(jnp.uint8) for bound in bounds)
        pairs = indices.reshape(*rows, -1, 2)
        codes = pairs[..., 0] << 4 | pairs[..., 1]
    else:
        codes = scaled.round().astype(jnp.int8) if kind == "int8" else scaled.astype(FP8)
    return Quantized(codes, scales[..., 0], kind, weight.dtype)


def dense(weight: Array | Quantized) -> Array:
    """The values that a weight stands for."""
    if not isinstance(weight, Quantized):
        return weight
    values = weight.codes
    if weight.kind == "nf4":
        indices = values[..., None] >> np.array([4, 0], np.uint8) & 15
        values = jnp.asarray(NF4_VALUES).at[indices].get(mode="promise_in_bounds")
    blocks = values.astype(jnp.float32).reshape(*weight.scales.shape, -1)
    return (blocks * weight.scales[..., None]).astype(weight.dtype).reshape(weight.shape)
