"""LoRA adapters as PEFT stores them."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jgemma import lora
from jgemma.config import Config
from jgemma.errors import JGemmaError
from jgemma.formats import names, safetensors
from jgemma.formats.checkpoint import Arrays
from jgemma.formats.description import write_json
from jgemma.formats.factors import Factors, attach
from jgemma.formats.hf import refuse_pickles
from jgemma.formats.location import ADAPTER_CONFIG, Location
from jgemma.modules import Decoder
from jgemma.text.files import read_json

WEIGHTS = "adapter_model.safetensors"

_ROOT = "base_model.model."
_KEY = re.compile(rf"{re.escape(_ROOT)}(.+)\.lora_[AB]\.weight")
_HONOURED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These only shaped training, or choose projections, which the stored tensors do as well.
_INERT = {
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "eva_config", "corda_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
}
# Any other option must be off, or have one of these values.
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # Other ways to start, such as PiSSA, also change the base weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def read(location: Location, config: Config) -> dict[str, Factors]:
    """The adapters in a PEFT folder, checked against the model that they are for."""
    settings = _read_settings(location.folder / ADAPTER_CONFIG)
    if not (paths := location.fetch([WEIGHTS])):
        refuse_pickles(location)
        raise location.lacks(WEIGHTS)
    stored = safetensors.Safetensors(paths)
    shapes_only = Decoder(config, np.float32)
    known = {
        prefix + name: name
        for name, _, _ in lora.projections(shapes_only)
        for prefix in names.PREFIXES
    }
    found = {}
    for module in dict.fromkeys(_module(key, paths[0]) for key in stored.tensors):
        keys = _keys(module)
        if absent := [key for key in keys if key not in stored.tensors]:
            raise location.lacks(f"the tensor {absent[0]}")
        a, b = map(stored.read, keys)
        if module in known:
            found[known[module]] = _scaled(a, b, module, settings, location)
        # Text-only training leaves a tower's adapters as they started, changing nothing.
        elif not names.is_unused(module, config) or b.any():
            raise _unmatched(keys[0], paths[0])
    if not found:
        raise JGemmaError(f"{paths[0]} has no adapter for any projection of this model.")
    attach(shapes_only, found)
    return found


def _keys(module: str) -> tuple[str, str]:
    return f"{_ROOT}{module}.lora_A.weight", f"{_ROOT}{module}.lora_B.weight"


def _module(key: str, path: Path) -> str:
    if not (match := _KEY.fullmatch(key)):
        raise _unmatched(key, path)
    return match[1]


def _unmatched(key: str, path: Path) -> JGemmaError:
    return JGemmaError(
        f"{path}: {key} matches no attention or MLP projection of this text model. Check that "
        "the adapter is for this model; if it is, merge it with PEFT and load the result."
    )


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    for name, value in sorted(settings.items(), key=lambda item: item[0] != "peft_type"):
        if value and name not in _HONOURED | _INERT and value not in _ALLOWED.get(name, ()):
            raise JGemmaError(
                f"{path}: {name} is {json.dumps(value)[:100]}, which jgemma does not implement. "
                "Merge the adapter with PEFT (merge_and_unload), and load the result."
            )
    return settings


def _scaled(
    a: np.ndarray, b: np.ndarray, module: str, settings: Mapping[str, Any], location: Location
) -> Factors:
    path = location.folder / ADAPTER_CONFIG
    rank = _setting(settings, "r", "rank_pattern", module, path)
    alpha = _setting(settings, "lora_alpha", "alpha_pattern", module, path)
    if a.ndim != 2 or len(a) != rank or not rank:
        raise JGemmaError(
            f"{path} gives {module} rank {rank}, but its lora_A has shape {a.shape}. "
            "The config and the weights must come from the same adapter."
        )
    return Factors(a, b, alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha)


def _setting(
    settings: Mapping[str, Any], name: str, patterns: str, module: str, path: Path
) -> float:
    """The value of the first pattern that matches the end of `module`, as in PEFT."""
    try:
        choices = (settings.get(patterns) or {}).items()
        matches = (value for key, value in choices if re.match(rf"(.*\.)?({key})$", module))
        value = next(matches, settings.get(name, 8))
    except (AttributeError, re.error):
        raise JGemmaError(f"{path}: {patterns} must map regular expressions to numbers.") from None
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise JGemmaError(f"{path}: {name} for {module} must be a number, not {value!r}.")
    return value


def write(
    folder: Path,
    found: Mapping[str, Factors],
    config: Config,
    base: tuple[str | None, str | None],
    dtype: np.dtype,
) -> None:
    """`base` is the name and revision of the model that the adapters are for."""
    multimodal = config.family in names.MULTIMODAL
    prefix = "model.language_model." if multimodal else "model."
    ranks = {prefix + name: factors.rank for name, factors in found.items()}
    alphas = {prefix + name: int(x) if x == int(x) else x for name, (_, _, x) in found.items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    # A bare name such as q_proj would also pick that projection in other layers and in towers.
    parts = Counter(name.rpartition(".")[2] for name in found)
    everywhere = not multimodal and set(parts.values()) == {len(config.layers)}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base[0],
        "revision": base[1],
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(parts if everywhere else ranks),
        "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
        "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
    }
    write_json(folder / ADAPTER_CONFIG, settings)
    arrays = {
        key: array.astype(dtype)
        for name, (a, b, _) in found.items()
        for key, array in zip(_keys(prefix + name), (a, b), strict=True)
    }
    safetensors.write(folder / WEIGHTS, Arrays(arrays), list(arrays))
