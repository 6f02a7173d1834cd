"""How a multimodal checkpoint sees."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

from jgemma.config.fields import Fields

_SIGLIP = {"num_attention_heads": 12, "patch_size": 16, "image_size": 224, "layer_norm_eps": 1e-6}
_GEMMA4 = {"num_attention_heads": 12, "patch_size": 16, "pooling_kernel_size": 3}
_GEMMA4 |= {"rms_norm_eps": 1e-6}  # type: ignore[dict-item]


@dataclasses.dataclass(frozen=True)
class Vision:
    tower: Literal["siglip", "gemma4", "patches"]
    patch: int
    pool: int
    """A token stands for a square of this many patches a side."""
    most_tokens: int
    marks: tuple[int, int, int]
    """The ids that open an image, stand for each of its tokens, and close it."""
    heads: int
    epsilon: float
    rope_base: float = 100.0

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """How many tokens wide and high an image of this size becomes."""
        if self.tower == "siglip":
            return (math.isqrt(self.most_tokens),) * 2
        side = self.patch * self.pool
        scale = math.sqrt(self.most_tokens * side**2 / (width * height))
        across, down = (int(scale * length / side) for length in (width, height))
        if not across or not down:  # A strip keeps one token across.
            long = min(max(width, height) // min(width, height), self.most_tokens)
            return (long, 1) if width > height else (1, long)
        return across, down


def parse_vision(values: Mapping[str, Any], processor: Mapping[str, Any]) -> Vision | None:
    """From config.json and the image processor's settings. None if jgemma has no tower for it."""
    family, outer = values.get("model_type"), Fields(values)
    if family == "gemma3":
        fields = Fields(values.get("vision_config") or {}, _SIGLIP, "vision_config ")
        patch, tokens = fields.count("patch_size"), outer.count("mm_tokens_per_image", 256)
        marks = {"boi_token_index": 255999, "image_token_index": 262144, "eoi_token_index": 256000}
        kind: Any = "siglip"
        pool, epsilon = fields.count("image_size") // patch // math.isqrt(tokens), "layer_norm_eps"
    elif family in ("gemma4", "gemma4_unified") and values.get("vision_config"):
        fields = Fields(values["vision_config"], _GEMMA4, "vision_config ")
        patch, tokens = fields.count("patch_size"), Fields(processor).count("max_soft_tokens", 280)
        marks = {"boi_token_id": 255999, "image_token_id": 258880, "eoi_token_id": 258882}
        kind = "gemma4" if family == "gemma4" else "patches"
        pool, epsilon = fields.count("pooling_kernel_size"), "rms_norm_eps"
    else:
        return None
    opener, inside, closer = (outer.count(name, default) for name, default in marks.items())
    base = Fields(fields.get("rope_parameters") or {}).number("rope_theta", 100)
    heads = fields.count("num_attention_heads")
    return Vision(
        kind, patch, pool, tokens, (opener, inside, closer), heads, fields.number(epsilon), base
    )
