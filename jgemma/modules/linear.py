"""Projections, fused where they read the same input."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.modules.weight import weight
from jgemma.ops.linear import LowRank, Projection, project


class Adapter(nnx.Module):
    """LoRA for one projection, laid out as in PEFT. It adds `alpha / rank * b @ a`."""

    def __init__(self, a: Float[Array, "R In"], b: Float[Array, "Out R"], alpha: float):
        self.a = nnx.LoRAParam(a)
        self.b = nnx.LoRAParam(b)
        self.alpha = alpha

    @property
    def rank(self) -> int:
        return self.a.get_value().shape[0]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Linear(nnx.Module):
    """One matmul that stands for one or more of a checkpoint's projections, its `parts`.

    The weight is `[*groups, slots, width, inputs]`, and each part owns a run of slots. A part's
    matrix is `weight[..., run, :, :]` with all but the last axis flattened. So gate and up are
    `[2, F, D]`, and Q, K and V are `[kv_heads, queries + 2, head, D]`: sharding over heads or
    width never cuts between parts.
    """

    def __init__(self, parts: Mapping[str, int], dtype: DTypeLike, *, bias: bool, **axes: int):
        *groups, width, inputs = axes.items()
        outputs = dict([*groups, ("slots", sum(parts.values())), width])
        self.parts = tuple(parts.items())
        self.weight = weight(dtype, **outputs, **dict([inputs]))
        self.bias = weight(dtype, **outputs) if bias else None
        self.adapters: nnx.Dict = nnx.Dict()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.get_value().shape

    def slots(self, part: str) -> slice:
        start = 0
        for name, count in self.parts:
            if name == part:
                return slice(start, start + count)
            start += count
        raise KeyError(part)

    def part_shape(self, part: str) -> tuple[int, int]:
        """The shape of the part's matrix in a checkpoint: outputs, inputs."""
        *groups, _, width, inputs = self.shape
        return math.prod(groups) * dict(self.parts)[part] * width, inputs

    def projection(self) -> Projection:
        """The arrays to apply. A lone slot loses its axis."""
        matrix = self.weight.get_value()
        bias = None if self.bias is None else self.bias.get_value()
        update = self.update()
        if self.shape[-3] > 1:
            return Projection(matrix, bias, update)
        return Projection(
            matrix[0],
            None if bias is None else bias[0],
            None if update is None else LowRank(update.down, update.up[0]),
        )

    def update(self) -> LowRank | None:
        """Every part's adapter as one block-diagonal update."""
        adapters = [(part, self.adapters[part]) for part, _ in self.parts if part in self.adapters]
        if not adapters:
            return None
        *groups, slots, width, _ = self.shape
        ups = []
        for part, adapter in adapters:
            run = self.slots(part)
            up = (adapter.b.get_value() * adapter.scale).reshape(*groups, -1, width, adapter.rank)
            around = [(0, 0)] * up.ndim
            around[-3] = (run.start, slots - run.stop)
            ups.append(jnp.pad(up, around))
        downs = [adapter.a.get_value() for _, adapter in adapters]
        return LowRank(jnp.concatenate(downs), jnp.concatenate(ups, axis=-1))

    def __call__(self, x: Float[Array, "*N In"]) -> Float[Array, "..."]:
        return project(x, self.projection())
