"""Adapters in host memory, as every format reads and writes them."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jgemma import lora
from jgemma.errors import JGemmaError
from jgemma.modules import Adapter, Decoder


class Factors(NamedTuple):
    """One projection's update, `alpha / rank * b @ a`."""

    a: np.ndarray
    b: np.ndarray
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.a)


def extract(decoder: Decoder) -> dict[str, Factors]:
    """The decoder's adapters, by the names of `lora.projections`."""
    found = {}
    for name, linear, part in lora.projections(decoder):
        if part in linear.adapters:
            adapter = linear.adapters[part]
            a, b = (np.asarray(x.get_value(), np.float32) for x in (adapter.a, adapter.b))
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise JGemmaError(
                    f"The adapter for {name} is not finite, so its training diverged. Use an "
                    "earlier checkpoint, or train with a lower learning rate."
                )
            found[name] = Factors(a, b, adapter.alpha)
    return found


def attach(decoder: Decoder, found: Mapping[str, Factors]) -> Decoder:
    adapters = {}
    for name, factors in found.items():
        a, b = (jax.device_put(x.astype(np.float32)) for x in (factors.a, factors.b))
        adapters[name] = Adapter(a, b, float(factors.alpha))
    return lora.attach(decoder, adapters) if adapters else decoder
