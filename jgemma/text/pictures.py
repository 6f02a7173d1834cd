"""Images, from wherever users keep them to upright RGB, and their place among the tokens."""

import base64
import contextlib
import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jgemma.config.vision import Vision
from jgemma.errors import JGemmaError, extra
from jgemma.text.messages import brief

MOST_PIXELS = 150_000_000
# Token `t` of image `i` has the id `FIRST_ID - i * STRIDE - t`.
FIRST_ID, STRIDE = -2, 2048

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_SIDEWAYS = (5, 6, 7, 8)  # Of EXIF's orientations.
_ORIENTATION = 0x0112


def data_of(source: Any) -> Any:
    """A PIL image as it is, and otherwise the bytes of a file."""
    if isinstance(source, Mapping):  # As the `datasets` library stores one.
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2])
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise ValueError("jgemma downloads no images; give a file")
    return (
        Path(source).expanduser().read_bytes() if isinstance(source, str | os.PathLike) else source
    )


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Any]:
    with extra("images"):
        from PIL import Image
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            data = data_of(source)
            image = (
                Image.open(io.BytesIO(data), formats=_FORMATS) if isinstance(data, bytes) else data
            )
        if not 0 < image.width * image.height <= MOST_PIXELS:
            raise ValueError(
                f"it is {image.width:,} by {image.height:,}, over {MOST_PIXELS:,} pixels"
            )
        yield image
    except Exception as error:  # Decoders fail in many ways.
        raise JGemmaError(f"Cannot read the image {brief(source)}: {error}.") from None


def token_count(source: Any, vision: Vision) -> int:
    """It decodes the image, so that a broken one is found before any long work."""
    with _opened(source) as image:
        image.load()
        across, down = vision.grid(*_upright_size(image))
    return across * down


def _upright_size(image: Any) -> tuple[int, int]:
    return image.size[::-1] if image.getexif().get(_ORIENTATION) in _SIDEWAYS else image.size


def pixels(source: Any, vision: Vision) -> np.ndarray:
    """`[height, width, 3]` bytes: upright, on white where it is transparent, and resized."""
    with _opened(source) as stored:
        from PIL import Image, ImageOps

        image: Any = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Converting would clip it, not scale it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        size = [count * vision.patch * vision.pool for count in vision.grid(*image.size)]
        smooth = Image.Resampling.BILINEAR if vision.tower == "siglip" else Image.Resampling.BICUBIC
        return np.asarray(image.convert("RGB").resize(size, smooth))


def expanded(
    tokens: np.ndarray, sources: Sequence[Any], vision: Vision, first: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """`tokens` with each placeholder grown to its image's ids, and how many each has become.

    The images are numbered from `first`.
    """
    (places,) = np.nonzero(tokens == vision.marks[1])
    if len(places) != len(sources):
        raise JGemmaError(f"The text has places for {len(places)} images, and {len(sources)} came.")
    counts = np.ones(len(tokens), int)
    counts[places] = [token_count(source, vision) for source in sources]
    grown = tokens.repeat(counts)
    ids = [FIRST_ID - (first + n) * STRIDE - np.arange(counts[at]) for n, at in enumerate(places)]
    grown[grown == vision.marks[1]] = np.concatenate([[], *ids])
    return grown, counts
