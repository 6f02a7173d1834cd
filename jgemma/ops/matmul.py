"""Products at the precision that their types promise."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array


def einsum(spec: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """`jnp.einsum`, except that float32 is never rounded to the accelerator's default."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=dtype)


def times_weight(
    x: Array, weight: Array, update: tuple[Array, Array] | None = None, *, backward: bool = False
) -> Array:
    """`x @ weight.T`, or `x @ weight` going `backward`, plus the same product of `update`."""
    out = "abc"[: weight.ndim - 1]
    spec = f"n{out},{out}i->ni" if backward else f"ni,{out}i->n{out}"
    y = einsum(spec, x, weight)
    if update is None:
        return y
    thin = einsum("nr,ri->ni" if backward else spec, *update)
    # Kept apart, the thin product is added inside the large one, which has bandwidth to spare.
    return y + jax.lax.optimization_barrier(thin)
