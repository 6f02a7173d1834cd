"""Projections, fused where they read the same input."""

import dataclasses
import math
from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma import sharding
from jgemma.modules.weight import use, weight
from jgemma.ops.linear import Dropout, LowRank, Projection
from jgemma.ops.norm import Gain, NormStyle, Stream
from jgemma.ops.vector import project_stream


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
        self.weight = weight(dtype, bare=False, **outputs, **dict([inputs]))
        self.bias = weight(dtype, bare=False, **outputs) if bias else None
        self.adapters: nnx.Dict = nnx.Dict()
        self.chosen: Array | None = nnx.data(None)
        """Set by `jgemma.lora.select`."""
        self.dropout: Dropout | None = nnx.data(None)
        self.joined: LowRank | None = nnx.data(None)
        """Set by `jgemma.lora.with_joined`, and used in place of the adapters."""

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

    def projection(self, x: Array) -> Projection:
        """What this device applies to `x`. Its results then go through `summed`."""
        weight, bias = use(self.weight, x.dtype, x), None
        if self.bias is not None:
            bias = use(self.bias, x.dtype, x)
            bias *= sharding.index("tensor") == 0 if self._splits_inputs else 1
        return Projection(weight, bias, self.update(weight.shape))

    def summed(self, y: Array) -> Array:
        return sharding.total(y, "tensor") if self._splits_inputs else y

    @property
    def _splits_inputs(self) -> bool:
        return self.weight.split[-1] == "tensor"

    def update(self, shape: tuple[int, ...]) -> LowRank | None:
        """The parts' adapters, padded with zeros to one rank, for a weight of this shape."""
        if self.joined or not self.adapters:
            return self.joined and dataclasses.replace(self.joined, chosen=self.chosen)
        *groups, _, width, inputs = shape
        rank = max(adapter.rank for adapter in self.adapters.values())
        downs, ups = [], []
        for part, count in self.parts:
            a, b = jnp.zeros((0, inputs)), jnp.zeros((math.prod(groups) * count * width, 0))
            if part in self.adapters:
                adapter = self.adapters[part]
                a, b = adapter.a.get_value(), adapter.b.get_value() * adapter.scale
            spare = (0, rank - len(a))
            downs.append(jnp.pad(a, [spare, (0, 0)]))
            ups.append(jnp.pad(b, [(0, 0), spare]).reshape(*groups, count, width, rank))
        owners = tuple(index for index, (_, count) in enumerate(self.parts) for _ in range(count))
        return LowRank(
            jnp.stack(downs), jnp.concatenate(ups, axis=-3), owners, self.chosen, self.dropout
        )

    def __call__(self, x: Float[Array, "*N In"]) -> Float[Array, "..."]:
        """`[*N, *groups, slots, width]`."""
        return self.after(Stream(x))[1]

    def after(
        self,
        stream: Stream,
        style: NormStyle | None = None,
        gain: Gain = None,
        activation: str | None = None,
    ) -> tuple[Array, Array]:
        """As `project_stream`."""
        x, y = project_stream(stream, gain, style, self.projection(stream.x), activation)
        return x, self.summed(y)


def dense_layer(name: str, dtype: DTypeLike, inputs: int, outputs: int) -> Linear:
    """A small projection, which is never split or quantised. It gives `[*N, 1, outputs]`."""
    return Linear({name: 1}, dtype, bias=False, outputs=outputs, inputs=inputs)
