"""The few shapes that programs are compiled for."""

import dataclasses

import jax
import numpy as np

from jgemma import backend
from jgemma.attention.cache import capacity_for
from jgemma.decode.steps import Models
from jgemma.errors import JGemmaError
from jgemma.modules import Decoder

SHORTEST_CACHE = 1024
# The rest of the free memory is for a chunk's activations and the allocator's slack.
_CACHE_SHARE = 0.7
# The sampler holds about this many float32 arrays of the vocabulary's size for each slot.
_LOGIT_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Pace:
    """How much work suits one call on a kind of device."""

    chunks: tuple[int, ...]
    """Prefill sizes, smallest first."""
    steps: int
    most_slots: int

    def chunk_for(self, tokens: int) -> int:
        """The largest size that would be over half full."""
        return max((size for size in self.chunks if size < 2 * tokens), default=self.chunks[0])


def pace_for(decoder: Decoder) -> Pace:
    if _device(decoder).platform == "cpu":
        return Pace(chunks=(32, 128), steps=2, most_slots=32)
    return Pace(chunks=(128, 512, 2048), steps=8, most_slots=256)


def chunk_holding(image_tokens: int) -> int:
    """512 holds an image of the usual size, and is a size that accelerators use anyway."""
    return image_tokens and max(_power_of_two(image_tokens), 512)


def length_for(decoder: Decoder, tokens: int) -> int:
    """The cache length for sequences of up to `tokens`."""
    return min(max(_power_of_two(tokens), SHORTEST_CACHE), decoder.config.context_length)


def slots_for(models: Models, length: int, requests: int | None) -> int:
    """As many slots as are of use and fit, rounded so that a change in memory seldom recompiles."""
    most = pace_for(models.target).most_slots
    wanted = min(_power_of_two(requests or most), most)
    each, free = slot_bytes(models, length), backend.free_memory()
    if each > free:
        raise JGemmaError(
            f"A cache for {length:,} tokens takes {each / 2**30:.1f} GiB, and {free / 2**30:.1f} "
            "GiB is free. Lower max_new_tokens or shorten the prompt."
        )
    fit = max(int(free * _CACHE_SHARE) // each, 1)
    rounding = max(fit.bit_length() - 2, 0)
    return min(wanted, fit >> rounding << rounding)


def slot_bytes(models: Models, length: int) -> int:
    cached = sum(
        2 * x.kv_heads * x.head_size * capacity_for(x.window, length) * np.dtype(dtype).itemsize
        for x, dtype in models.layers()
    )
    logits = _LOGIT_COPIES * models.target.config.vocab_size
    return cached + 4 * (logits + length) * (1 + models.guesses)


def _device(decoder: Decoder) -> jax.Device:
    return next(iter(decoder.norm.weight.get_value().sharding.addressable_devices))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
