"""From the images among some tokens to what a tower takes, and to their embeddings."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgemma import backend
from jgemma.config.vision import Vision
from jgemma.pools import READERS, in_order
from jgemma.text import pictures
from jgemma.vision.tower import Images, Patches, Tower


def embeddings(tower: Tower, tokens: np.ndarray, sources: Sequence[Any], like: Any) -> Any:
    """`[*tokens.shape, size]`: those of the images whose ids are in `tokens`, and else zero.

    `like` has the shape and type of one embedding. They stay on the device.
    """
    images, rows = _numbered(tokens)
    wanted = np.unique(images[images >= 0])
    weights, structure = jax.tree.flatten(tower)
    total = jnp.zeros((*tokens.shape, *like.shape), like.dtype)
    for number, image in zip(wanted, _read(wanted, sources, tower.vision), strict=True):
        total = _placed(
            total, _seen(structure, weights, image), np.where(images == number, rows, -1)
        )
    return total


@functools.partial(jax.jit, static_argnums=0, compiler_options=backend.COMPILER_OPTIONS)
def _seen(structure: Any, weights: list[jax.Array], image: Patches) -> jax.Array:
    return structure.unflatten(weights)(image)


@functools.partial(jax.jit, donate_argnums=0)
def _placed(total: jax.Array, seen: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(rows[..., None] < 0, total, seen[rows])


def for_training(vision: Vision, tokens: np.ndarray, sources: Sequence[Any], most: int) -> Images:
    """The images of `[rows, length]` tokens, with room for `most` in each row."""
    images, rows = _numbered(tokens)
    room = Patches(*(np.zeros((len(tokens), most, *x.shape), x.dtype) for x in blank(vision)))
    for row, numbers in enumerate(images):
        wanted = np.unique(numbers[numbers >= 0])
        rows[row] += np.searchsorted(wanted, numbers) * vision.most_tokens
        for place, image in enumerate(_read(wanted, sources, vision)):
            for field, values in zip(room, image, strict=True):
                field[row, place] = values
    return Images(room, np.where(images < 0, 0, rows).astype(np.int32))


def blank(vision: Vision) -> Patches:
    side = vision.patch * vision.pool
    return _patches(np.zeros((side, side, 3), np.uint8), vision)


def _numbered(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's image, which is negative for text, and its place in that image."""
    return np.divmod(pictures.FIRST_ID - tokens, pictures.STRIDE)


def _read(numbers: np.ndarray, sources: Sequence[Any], vision: Vision) -> Iterator[Patches]:
    with ThreadPoolExecutor(READERS) as pool:
        yield from in_order(
            pool, lambda n: _patches(pictures.pixels(sources[n], vision), vision), numbers
        )


def _patches(pixels: np.ndarray, vision: Vision) -> Patches:
    patch, pool = vision.patch, vision.pool
    down, across = (length // (patch * pool) for length in pixels.shape[:2])
    cut = pixels.reshape(down, pool, patch, across, pool, patch, 3).transpose(0, 3, 1, 4, 2, 5, 6)
    row, column, inner_row, inner_column = np.indices(cut.shape[:4], np.int32).reshape(4, -1)
    places = np.stack([column * pool + inner_column, row * pool + inner_row], axis=1)
    spare = [(0, vision.most_tokens * pool**2 - len(places)), (0, 0)]
    return Patches(
        np.pad(cut.reshape(len(places), -1), spare), np.pad(places, spare), np.int32(len(places))
    )
