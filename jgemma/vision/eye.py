"""A checkpoint's tower on the device."""

import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jgemma import backend
from jgemma.config.vision import Vision
from jgemma.errors import JGemmaError
from jgemma.formats.checkpoint import READERS, Checkpoint, in_order
from jgemma.text import pictures
from jgemma.vision import towers

_OWNERS = "vision_tower|multi_modal_projector|embed_vision|vision_embedder"
_NAME = re.compile(rf"(?:model\.)?(?:{_OWNERS})\.(?:vision_model\.|multimodal_embedder\.)?(.*)")
_IN_LAYER = re.compile(r"encoder\.layers\.(\d+)\.(.*)")


class Eye:
    def __init__(self, vision: Vision, checkpoint: Checkpoint, dtype: Any, size: int):
        """Its embeddings have this `dtype` and `size`."""
        self._vision, self._dtype, self._size = vision, dtype, size
        weights: dict[str, Any] = {}
        layers: dict[str, dict[int, np.ndarray]] = {}
        for match in filter(None, map(_NAME.fullmatch, checkpoint.tensors)):
            values = checkpoint.read(match[0]).astype(dtype)
            if inner := _IN_LAYER.fullmatch(match[1]):
                layers.setdefault(inner[2], {})[int(inner[1])] = values
            else:
                weights[match[1]] = values
        self._run = jax.jit(
            functools.partial(getattr(towers, vision.tower), vision),
            compiler_options=backend.COMPILER_OPTIONS,
        )
        try:
            weights["layers"] = {
                name: np.stack([x[n] for n in range(len(x))]) for name, x in layers.items()
            }
            side = vision.patch * vision.pool
            self._run.eval_shape(weights, *self._patches(np.zeros((side, side, 3), np.uint8)))
        except (KeyError, TypeError, ValueError) as error:
            raise JGemmaError(
                f"The model's vision tower is missing or misshapen ({str(error)[:200]}), so it "
                "cannot take images. Use a checkpoint that has all of it."
            ) from None
        self._weights = jax.device_put(weights)

    def embeddings(self, tokens: np.ndarray, sources: Sequence[Any]) -> np.ndarray:
        """`[*tokens.shape, size]`: those of the images whose ids are in `tokens`, and else zero."""
        inside = tokens <= pictures.FIRST_ID
        images, rows = np.divmod(pictures.FIRST_ID - tokens[inside], pictures.STRIDE)
        wanted, which = np.unique(images, return_inverse=True)
        with ThreadPoolExecutor(READERS) as pool:
            ready = in_order(
                pool, lambda n: self._patches(pictures.pixels(sources[n], self._vision)), wanted
            )
            seen = [self._run(self._weights, *patches) for patches in ready]
        embeddings = np.zeros((*tokens.shape, self._size), self._dtype)
        if seen:
            embeddings[inside] = np.stack(jax.device_get(seen))[which, rows]
        return embeddings

    def _patches(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.int32]:
        """As the towers take them, padded so that every image shares one compiled program."""
        patch, pool = self._vision.patch, self._vision.pool
        down, across = (length // (patch * pool) for length in pixels.shape[:2])
        cut = pixels.reshape(down, pool, patch, across, pool, patch, 3).transpose(
            0, 3, 1, 4, 2, 5, 6
        )
        row, column, inner_row, inner_column = np.indices(cut.shape[:4], np.int32).reshape(4, -1)
        places = np.stack([column * pool + inner_column, row * pool + inner_row], axis=1)
        spare = [(0, self._vision.most_tokens * pool**2 - len(places)), (0, 0)]
        values = cut.reshape(len(places), -1) / np.float32(255)
        return np.pad(values, spare), np.pad(places, spare), np.int32(len(places))
