"""How a module declares a weight."""

import jax
from flax import nnx
from jax.typing import DTypeLike


def weight(dtype: DTypeLike, **axes: int) -> nnx.Param:
    """A shape with named axes and no values, so a weight that is never loaded cannot be used."""
    return nnx.Param(jax.ShapeDtypeStruct(tuple(axes.values()), dtype), axes=tuple(axes))
