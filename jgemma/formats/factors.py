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
    magnitude: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return len(self.a)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {k: x for k, x in self._asdict().items() if isinstance(x, np.ndarray)}


def extract(decoder: Decoder) -> dict[str, Factors]:
    """The decoder's adapters, by the names of `lora.projections`."""
    found = {}
    for name, linear, part in lora.projections(decoder):
        if part in linear.adapters:
            adapter = linear.adapters[part]
            arrays = {key: np.asarray(x, np.float32) for key, x in adapter.arrays.items()}
            if not all(np.isfinite(x).all() for x in arrays.values()):
                raise JGemmaError(
                    f"The adapter for {name} is not finite, so its training diverged. Use an "
                    "earlier checkpoint, or train with a lower learning rate."
                )
            found[name] = Factors(alpha=adapter.alpha, **arrays)
    return found


def attach(decoder: Decoder, found: Mapping[str, Factors]) -> Decoder:
    adapters = {}
    for name, factors in found.items():
        arrays = jax.device_put({key: x.astype(np.float32) for key, x in factors.arrays.items()})
        adapters[name] = Adapter(alpha=float(factors.alpha), **arrays)
    return lora.attach(decoder, adapters) if adapters else decoder
