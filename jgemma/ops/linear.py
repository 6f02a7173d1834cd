"""A frozen weight and its low-rank update, applied together."""

from typing import NamedTuple

from jaxtyping import Array, Float

from jgemma.ops.matmul import einsum


class LowRank(NamedTuple):
    """The update `up @ down`, in float32 and already scaled."""

    down: Float[Array, "R In"]
    up: Float[Array, "*Out R"]


class Projection(NamedTuple):
    weight: Float[Array, "*Out In"]
    bias: Float[Array, "*Out"] | None = None
    update: LowRank | None = None


def project(x: Float[Array, "*N In"], projection: Projection) -> Float[Array, "..."]:
    weight, bias, update = projection
    out = "abc"[: weight.ndim - 1]
    spec = f"...i,{out}i->...{out}"
    y = einsum(spec, x, weight)
    if update is not None:
        # Never folded into the weight: rounding the sum to bfloat16 would erase a small update.
        low = einsum("...i,ri->...r", x, update.down.astype(x.dtype))
        y += einsum(spec, low, update.up.astype(x.dtype))
    return y if bias is None else y + bias
