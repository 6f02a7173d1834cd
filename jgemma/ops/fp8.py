"""Products on fp8 tensor cores, which run at twice the rate of bfloat16 ones.

Each operand has one scale, a power of two. Such a scale changes no rounding, so a token's result
does not depend on the rest of its batch until its values are 2^14 below the batch's largest.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jgemma import backend
from jgemma.ops.quantized import FP8, Quantized, to_fp8

GRADIENT = jnp.float8_e5m2  # Gradients need range more than they need digits.
# With fewer rows, a product is bound by reading the weight, and rounding them would gain nothing.
_LEAST_ROWS = 256
_ALIGNMENT = 16


def suits(rows: int, shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether `rows` of this type should meet a matrix of this shape in fp8."""
    aligned = all(size % _ALIGNMENT == 0 for size in shape[-2:])
    return backend.has_fp8() and aligned and rows >= _LEAST_ROWS and dtype == jnp.bfloat16


def multiplies(x: Array | Quantized, weight: Array | Quantized) -> bool:
    is_fp8 = isinstance(weight, Quantized) and weight.kind == "fp8"
    return is_fp8 and suits(x.shape[0], weight.shape, x.dtype)


def operand(x: Array | Quantized, *, backward: bool) -> Quantized:
    return x if isinstance(x, Quantized) else to_fp8(x, GRADIENT if backward else FP8)


def product(
    spec: str, left: Quantized, right: Quantized, *, long: bool = False, dtype: Any = None
) -> Array:
    """`left` is flattened after its first axis, and `right` before its last.

    Tensor cores sum fp8 products in about 14 bits, which is too few for a `long` sum.
    """
    dtype = dtype or left.dtype

    def scaled(x: Quantized, *shape: int) -> Array:
        """The form that XLA recognises, and hands to cuBLAS as it is."""
        return x.codes.reshape(shape).astype(dtype) * x.scales.reshape(()).astype(dtype)

    return jnp.einsum(
        spec,
        scaled(left, left.shape[0], -1),
        scaled(right, -1, right.shape[-1]),
        precision=jax.lax.Precision.HIGHEST if long else jax.lax.Precision.DEFAULT,
    )
