"""From a data set to its examples."""

import datetime
from typing import Any

from jgemma.data.columns import ColumnNames, renamed
from jgemma.data.examples import Examples, check, stream_examples
from jgemma.data.readers import Data
from jgemma.data.summary import Summary
from jgemma.text import Tokenizer


def prepare(
    data: Data,
    tokenizer: Tokenizer | None,
    *,
    max_length: int,
    columns: ColumnNames | None = None,
    date: datetime.date | None = None,
) -> Examples:
    """Read and tokenise a data set. `date` is what a chat template takes for today."""
    from jgemma.data import bulk

    data, date = renamed(data, columns), date or datetime.date.today()
    if (examples := bulk.prepare(data, tokenizer, max_length, date)) is not None:
        return examples
    check(data)
    summary = Summary(max_length)
    images: list[Any] = []
    return Examples.of(stream_examples(data, tokenizer, summary, date, images), summary, images)
