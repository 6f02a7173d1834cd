"""Rotary position settings. Each kind of scaling comes down to slowing each frequency."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jgemma.config.fields import Fields


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    """Radians for each position, one for each pair of a head's features."""
    base: float = 0.0
    """Theta, from which the frequencies were made."""
    magnitude: float = 1.0
    """Scales the cosines and sines."""
    reach: int = 0
    """The context that scaling extends the model to, where the config implies one."""
    trained_length: int = 0
    """In a sequence longer than this, the next two fields apply."""
    long_frequencies: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    dynamic_factor: float | None = None


def parse_rope(values: Mapping[str, Any], head_size: int, context_length: int) -> Rope:
    """Read `rope_parameters` (transformers 5), or `rope_scaling` with `rope_theta` (4)."""
    defaults = {
        "rope_type": values.get("type", "default"),
        "original_max_position_embeddings": context_length,
    }
    fields = Fields(values, defaults, place="the RoPE setting ")
    scale, understood = fields.one_of("rope_type", _KINDS)
    for name in sorted(values.keys() - {"rope_theta", "type", *defaults, *understood}):
        if values[name] is not None and (name, values[name]) != ("partial_rotary_factor", 1):
            raise fields.refuse(name, f"jgemma cannot apply it to {fields.get('rope_type')} RoPE")
    # Rounded where transformers rounds: a last bit of frequency shows at position 100,000.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    periods = (fields.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    return dataclasses.replace(
        scale(fields, periods, context_length), base=fields.number("rope_theta")
    )


def _frequencies(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


def _default(fields: Fields, periods: np.ndarray, context_length: int) -> Rope:
    return Rope(_frequencies(1 / periods))


def _linear(fields: Fields, periods: np.ndarray, context_length: int) -> Rope:
    return Rope(_frequencies(1 / periods / fields.number("factor")))


def _proportional(fields: Fields, periods: np.ndarray, context_length: int) -> Rope:
    """Only the fastest pairs turn."""
    turning = np.arange(len(periods)) < int(
        fields.number("partial_rotary_factor", 1) * len(periods)
    )
    return Rope(_frequencies(turning / periods / fields.number("factor", 1)))


def _dynamic(fields: Fields, periods: np.ndarray, context_length: int) -> Rope:
    factor = fields.number("factor")
    return Rope(
        _frequencies(1 / periods),
        reach=int(context_length * factor),
        trained_length=context_length,
        dynamic_factor=factor,
    )


def _blend(periods: np.ndarray, factor: float, slowed: np.ndarray) -> tuple[float, ...]:
    """Frequencies divided by `factor` where `slowed` is 1, and as they were where it is 0."""
    slowed = np.clip(slowed, 0, 1)
    return _frequencies(slowed / periods / factor + (1 - slowed) / periods)


def _llama3(fields: Fields, periods: np.ndarray, context_length: int) -> Rope:
    low, high = fields.number("low_freq_factor"), fields.number("high_freq_factor")
    turns = fields.count("original_max_position_embeddings") / (math.tau * periods)
    return Rope(_blend(periods, fields.number("factor"), (high - turns) / (high - low)))


def _yarn(fields: Fields, periods: np.ndarray, context_length: int) -> Rope:
    original = fields.count("original_max_position_embeddings")
    factor = fields.number("factor", context_length / original)

    def pair_that_turns(times: float) -> float:
        return len(periods) * math.log(original / (math.tau * times), fields.number("rope_theta"))

    def magnitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(fields.get("beta_fast") or 32)
    last = pair_that_turns(fields.get("beta_slow") or 1)
    if fields.get("truncate") is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(periods) - 1)
    slowed = (np.arange(len(periods), dtype=np.float32) - first) / (last - first or 0.001)
    top, bottom = fields.get("mscale"), fields.get("mscale_all_dim")
    default = magnitude(top) / magnitude(bottom) if top and bottom else magnitude(1)
    return Rope(
        _blend(periods, factor, slowed),
        magnitude=fields.number("attention_factor", default),
        reach=int(original * factor),
    )


def _longrope(fields: Fields, periods: np.ndarray, context_length: int) -> Rope:
    original = fields.count("original_max_position_embeddings")
    factor = max(fields.number("factor", context_length / original), 1)

    def slowed_by(name: str) -> tuple[float, ...]:
        if np.shape(fields.get(name)) != periods.shape:
            raise fields.refuse(name, f"it must be a list of {len(periods)} numbers")
        return _frequencies(1 / (np.float32(fields.get(name)) * periods))

    return Rope(
        slowed_by("short_factor"),
        magnitude=fields.number("attention_factor", math.sqrt(1 + math.log(factor, original))),
        reach=int(original * factor),
        trained_length=original,
        long_frequencies=slowed_by("long_factor"),
    )


_YARN_SHAPE = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned")
_KINDS: dict[str, tuple[Callable[[Fields, np.ndarray, int], Rope], tuple[str, ...]]] = {
    "default": (_default, ()),
    "linear": (_linear, ("factor",)),
    "proportional": (_proportional, ("factor", "partial_rotary_factor")),
    "dynamic": (_dynamic, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("factor", "attention_factor", *_YARN_SHAPE)),
    "longrope": (_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
}
