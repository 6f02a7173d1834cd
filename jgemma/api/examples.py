"""A user's data, tokenised for one model and checked against it."""

import datetime
from typing import Any

import numpy as np

from jgemma import hosts
from jgemma.api.model import Model
from jgemma.console import say
from jgemma.data import Data, Examples, length_limit, prepare
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer
from jgemma.vision.images import for_training


def examples_for(
    model: Model, data: Data, max_length: int | None, date: datetime.date | None = None
) -> Examples:
    limit = length_limit(max_length, model.config.context_length)
    examples = prepare(data, model.tokenizer, max_length=limit, date=date, crew=hosts.crew())
    if (largest := examples.largest_id) >= model.config.vocab_size:
        row = examples.offsets.searchsorted(examples.tokens.argmax(), side="right")
        raise JGemmaError(
            f"Example {row} holds token id {largest}, and this model's ids run from 0 to "
            f"{model.config.vocab_size - 1}. Remove that token from the data."
        )
    say(str(examples.summary))
    return examples


def with_images(batches: Any, model: Model, examples: Examples) -> Any:
    """The batches with their images: as embeddings, or as patches for a tower that is tuned."""
    sources, tower = examples.images, model.decoder.vision_tower
    if not sources:
        return batches
    if tower is None:
        return batches.map(lambda x: x._replace(embeddings=model.see(x.tokens, sources)))
    # No row holds more than if it were all made of the example that has them closest together.
    opens = (examples.tokens < 0) & (np.roll(examples.tokens, 1) >= 0)
    counts = np.add.reduceat(opens, examples.offsets[:-1], dtype=np.int64)
    most = min(int((counts * batches[0].tokens.shape[1] // examples.lengths).max()), len(sources))
    return batches.map(
        lambda x: x._replace(images=for_training(tower.vision, x.tokens, sources, most))
    )


def tokenizer_of(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise JGemmaError("This data needs a tokenizer, and the model has none.")
    return model.tokenizer
