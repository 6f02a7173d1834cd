"""A user's data, tokenised for one model and checked against it."""

import datetime
from collections.abc import Sequence
from typing import Any

from jgemma.api.model import Model
from jgemma.console import say
from jgemma.data import Data, Examples, length_limit, prepare
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer


def examples_for(
    model: Model, data: Data, max_length: int | None, date: datetime.date | None = None
) -> Examples:
    limit = length_limit(max_length, model.config.context_length)
    examples = prepare(data, model.tokenizer, max_length=limit, date=date)
    if (largest := examples.largest_id) >= model.config.vocab_size:
        row = examples.offsets.searchsorted(examples.tokens.argmax(), side="right")
        raise JGemmaError(
            f"Example {row} holds token id {largest}, and this model's ids run from 0 to "
            f"{model.config.vocab_size - 1}. Remove that token from the data."
        )
    say(str(examples.summary))
    return examples


def with_images(batches: Any, model: Model, images: Sequence[Any]) -> Any:
    """The batches, with the embeddings of their images if the data has any."""
    if not images:
        return batches
    return batches.map(lambda batch: batch._replace(embeddings=model.see(batch.tokens, images)))


def tokenizer_of(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise JGemmaError("This data needs a tokenizer, and the model has none.")
    return model.tokenizer
