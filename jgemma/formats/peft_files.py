"""The two files of a PEFT folder."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jgemma.errors import JGemmaError
from jgemma.formats.hf import refuse_pickles
from jgemma.formats.location import Location
from jgemma.formats.safetensors import Safetensors
from jgemma.text.files import read_json

WEIGHTS = "adapter_model.safetensors"
_TABLE = re.compile(r".*\.(embed_tokens|lm_head)\.(base_layer\.)?weight")
_HONOURED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"}
# These only shaped training, or choose what was trained, which the stored tensors do as well.
_INERT = {
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "modules_to_save", "bias"),
    *("lora_dropout", "eva_config", "corda_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
}
# Any other option must be off, or have one of these values.
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    # Other ways to start, such as PiSSA, also change the base weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def open_weights(location: Location) -> Safetensors:
    if not (paths := location.fetch([WEIGHTS])):
        refuse_pickles(location)
        raise location.lacks(WEIGHTS)
    return Safetensors(paths)


def table_rows(location: Location) -> int:
    """The height of the embedding or head that it holds, or 0."""
    tensors = Safetensors(location.fetch([WEIGHTS])).tensors
    return max(
        (x.shape[0] for key, x in tensors.items() if _TABLE.fullmatch(key) and x.shape), default=0
    )


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    for name, value in sorted(settings.items(), key=lambda item: item[0] != "peft_type"):
        if value and name not in _HONOURED | _INERT and value not in _ALLOWED.get(name, ()):
            raise JGemmaError(
                f"{path}: {name} is {json.dumps(value)[:100]}, which jgemma does not implement. "
                "Merge the adapter with PEFT (merge_and_unload), and load the result."
            )
    return settings


def setting(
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
