"""A longer context than a model was trained with, by position interpolation (Chen et al., 2023)."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from jgemma.config.families import parse_config
from jgemma.config.shared import FULL
from jgemma.errors import JGemmaError


def extended(values: Mapping[str, Any], length: int | None) -> dict[str, Any]:
    """A config.json whose global layers turn as far over `length` as they did over the context."""
    new = copy.deepcopy(dict(values))
    if length is None:
        return new
    before, text = parse_config(values), new.get("text_config") or new
    factor = length / before.context_length
    name = next((x for x in ("rope_scaling", "rope_parameters") if text.get(x)), "rope_scaling")
    text[name] = text.get(name) or {}
    rope = text[name].get(FULL, text[name])
    kind = rope.pop("type", None) or rope.get("rope_type", "default")
    rope["rope_type"] = "linear" if kind == "default" else kind
    rope["factor"] = factor * (rope.get("factor") or 1)
    text["max_position_embeddings"] = length
    pairs = zip(before.layers, parse_config(new).layers, strict=True)
    if not all(
        np.allclose(np.multiply(now.rope.frequencies, factor), old.rope.frequencies, 1e-5, 0)
        for old, now in pairs
        if old.window is None
    ):
        raise JGemmaError(
            f"max_length is {length:,}, but this model's context is {before.context_length:,} "
            f"tokens, and its RoPE ({kind}) cannot be stretched. Ask for that many or fewer."
        )
    return new
