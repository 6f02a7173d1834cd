"""What a model is, whichever family it comes from."""

from jgemma.config.families import parse_config
from jgemma.config.model import Config, LayerConfig
from jgemma.config.rope import Rope

__all__ = ["Config", "LayerConfig", "Rope", "parse_config"]
