"""Adapters fused and cast once for decoding, and not again for each token."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from jgemma.modules import Decoder, Linear
from jgemma.modules.weight import copied
from jgemma.ops.linear import LowRank

# With the arrays that each was made from, so that a later call starts at once.
_made: weakref.WeakKeyDictionary[Linear, tuple[list[Any], LowRank]] = weakref.WeakKeyDictionary()


def joined(decoder: Decoder) -> tuple[LowRank | None, ...]:
    """One for each projection of attention and the MLP."""
    return tuple(_of(x, decoder.dtype) if x.adapters else None for x in _linears(decoder))


def with_joined(decoder: Decoder, updates: Sequence[LowRank | None]) -> Decoder:
    decoder = copied(decoder)
    for linear, update in zip(_linears(decoder), updates, strict=False):
        linear.joined = update
    return decoder


def _linears(decoder: Decoder) -> list[Linear]:
    pairs = ((block.self_attn, block.mlp) for block in decoder.layers)
    return [x for heads, mlp in pairs for x in (heads.qkv, heads.out, mlp.gate_up, mlp.down)]


def _of(linear: Linear, dtype: Any) -> LowRank:
    parts = [y for x in linear.adapters.values() for y in (*x.arrays.values(), x.alpha)]
    parts.append(linear.weight.get_value())  # DoRA's gains depend on it.
    before, update = _made.get(linear, ([], None))
    if update is None or len(before) != len(parts) or not all(map(operator.is_, before, parts)):
        _made[linear] = parts, (update := _join(linear, dtype))
    return update


@functools.partial(jax.jit, static_argnums=1)
def _join(linear: Linear, dtype: Any) -> LowRank:
    update: Any = linear.update(linear.weight.get_value())
    return dataclasses.replace(update, down=update.down.astype(dtype), up=update.up.astype(dtype))
