"""One layer's keys and values for a fixed set of slots, and the two ways of adding to them."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgemma.attention.core import attend
from jgemma.attention.spans import Spans
from jgemma.config import LayerConfig

# A ring outlasts its window by at least this, so that so many tokens can be taken back.
REWIND = 64


def capacity_for(window: int | None, length: int) -> int:
    """How many positions a layer keeps, in whole blocks so that no kernel pads the cache."""
    kept = length if window is None else min(length, window + REWIND)
    return 128 if kept <= 128 else kept + -kept % 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Position `p` of a slot is at `p % capacity`. Only sliding layers ever wrap."""

    keys: Float[Array, "slots Hkv capacity D"]
    values: Float[Array, "slots Hkv capacity D"]
    window: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, layer: LayerConfig, slots: int, length: int, dtype: DTypeLike) -> Self:
        """A cache for sequences of up to `length` tokens."""
        capacity = capacity_for(layer.window, length)
        shape = (slots, layer.kv_heads, capacity, layer.head_size)
        window = layer.window if capacity < length else None
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), window)

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def attend(
        self, q: Array, k: Array, v: Array, spans: Spans, *, scale: float, softcap: float | None
    ) -> tuple[Array, Self]:
        """Row `b` adds up to `REWIND` tokens to slot `b`, and attends over that slot."""
        slots, heads, capacity, size = self.keys.shape
        cache = self.write(jnp.arange(slots)[:, None], spans.end - 1, k, v)
        # Each KV head becomes a row of its own, so that the cache is read as it lies.
        keys, values = (x.reshape(-1, capacity, 1, size) for x in (cache.keys, cache.values))
        grouped = q.reshape(slots, q.shape[1], heads, -1, size).swapaxes(1, 2)
        mixed = attend(
            jax.lax.collapse(grouped, 0, 2),
            keys,
            values,
            Spans(*(jnp.repeat(x, heads, axis=0) for x in spans)),
            scale=scale,
            softcap=softcap,
            ring=self.window is not None,
        )
        return mixed.reshape(grouped.shape).swapaxes(1, 2).reshape(q.shape), cache

    def write(
        self,
        slots: Int[Array, "*#N"],
        positions: Int[Array, "*N"],
        k: Float[Array, "*N Hkv D"],
        v: Float[Array, "*N Hkv D"],
    ) -> Self:
        """Store keys and values. Those at a negative position are dropped."""
        at = self._index(slots, jnp.where(positions < 0, self.capacity, positions % self.capacity))
        return dataclasses.replace(
            self,
            keys=self.keys.at[at].set(k, mode="drop"),
            values=self.values.at[at].set(v, mode="drop"),
        )

    def read(self, slot: Int[Array, ""], positions: Int[Array, " N"]) -> tuple[Array, Array]:
        """Keys and values `[N, Hkv, D]`."""
        at = self._index(slot, positions % self.capacity)
        return self.keys[at], self.values[at]

    def _index(self, slots: Array, places: Array) -> tuple[Array, Array, Array]:
        return slots[..., None], jnp.arange(self.keys.shape[1]), places[..., None]


class PackedCache(NamedTuple):
    """A cache as a chunk of prompts sees it. Each row is one token, and prompts lie end to end.

    Only the first prompt may continue what its slot holds. Those keys are put in front of the
    chunk's, so that every token sees one run of keys, and a chunk may be longer than a ring.
    """

    cache: KVCache
    slots: Int[Array, " T"]
    ends: Int[Array, " T"]
    """How long each token's sequence is after this chunk."""

    def attend(
        self, q: Array, k: Array, v: Array, spans: Spans, *, scale: float, softcap: float | None
    ) -> tuple[Array, Self]:
        cache = self.cache
        q, k, v, start, end = (x[:, 0] for x in (q, k, v, *spans))
        positions, reach = end - 1, cache.window or cache.capacity
        past = cache.read(self.slots[0], positions[0] + jnp.arange(-reach, 0))
        keys, values = (jnp.concatenate(pair)[None] for pair in zip(past, (k, v), strict=True))
        stop = reach + 1 + jnp.arange(len(q))
        moved = Spans((stop - (end - start))[None], stop[None])
        mixed = attend(q[None], keys, values, moved, scale=scale, softcap=softcap)
        survives = positions >= self.ends - cache.capacity
        cache = cache.write(self.slots, jnp.where(survives, positions, -1), k, v)
        return mixed.swapaxes(0, 1), self._replace(cache=cache)
