"""Flax modules. They ask what a layer has, never which family it is from."""

from jgemma.modules.adapter import Adaptable, Adapter
from jgemma.modules.decoder import Decoder
from jgemma.modules.linear import Linear
from jgemma.modules.recompute import Recompute

__all__ = ["Adaptable", "Adapter", "Decoder", "Linear", "Recompute"]
