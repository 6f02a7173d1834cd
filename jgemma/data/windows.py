"""Running text as llama.cpp's perplexity tool scores it."""

from pathlib import Path

import numpy as np

from jgemma.data.packing import Batch
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer
from jgemma.text.codec import escape

DEFAULT_WINDOW = 512


def windows(path: Path, tokenizer: Tokenizer, length: int, most: int | None) -> list[Batch]:
    """Rows that do not overlap. Each begins with BOS, and is scored on its second half."""
    try:
        text = path.read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise JGemmaError(f"Cannot read {path} as UTF-8 text: {error}.") from None
    ids = tokenizer.encode(escape(text, tokenizer.codec.control_pattern))  # <unk> is only text.
    length = min(length, len(ids))
    if length < 4:
        raise JGemmaError(f"A window of {path} would hold {length} tokens, too few to score.")
    rows = np.array(ids[: len(ids) // length * length], np.int32).reshape(-1, length)[:most]
    if tokenizer.bos_id is not None:
        rows[:, 0] = tokenizer.bos_id
    positions = np.arange(length, dtype=np.int32)
    scored = (positions >= length // 2) & (positions < length - 1)
    labels = np.where(scored, np.roll(rows, -1, axis=1), -1)
    return [Batch(x, positions, np.ones_like(x), y) for x, y in zip(rows, labels, strict=True)]
