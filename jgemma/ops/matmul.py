"""Products at the precision that their types promise."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array


def einsum(spec: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """`jnp.einsum`, except that float32 is never rounded to the accelerator's default."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=dtype)
