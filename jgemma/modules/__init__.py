"""Flax modules. They ask what a layer has, never which family it is from."""

from jgemma.modules.decoder import Decoder
from jgemma.modules.linear import Adapter, Linear
from jgemma.modules.recompute import Recompute

__all__ = ["Adapter", "Decoder", "Linear", "Recompute"]
