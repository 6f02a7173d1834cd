"""Examples as training sees them, for people to read."""

import datetime
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from jgemma.data.examples import Example, require_some, stream_examples
from jgemma.data.readers import Data
from jgemma.data.summary import Summary
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer


class Preview(NamedTuple):
    text: str
    tokens: list[int]
    scored: list[int]  # 0 or 1 for each token.
    runs: list[tuple[str, bool]]  # The text in pieces, and whether each is scored.


def preview(
    data: Data,
    tokenizer: Tokenizer | None,
    *,
    max_length: int,
    rows: int | None = None,
    date: datetime.date | None = None,
    summary: Summary | None = None,
) -> list[Preview]:
    """The first `rows` examples, or all of them. Little more of the data is read than they need.

    Pass an empty `summary` to have it filled in for the part that was read.
    """
    if rows is not None and rows < 0:
        raise JGemmaError(f"rows cannot be negative, but is {rows}.")
    summary = summary or Summary(max_length)
    summary.max_length = max_length
    examples = stream_examples(data, tokenizer, summary, date)
    shown = [_shown(example, tokenizer) for example in islice(examples, rows)]
    if rows != 0:
        require_some(summary)
    return shown


def _shown(example: Example, tokenizer: Tokenizer | None) -> Preview:
    tokens, scored = example.tokens.tolist(), example.scored.tolist()
    if tokenizer is None:
        pieces = [f" {id}" if index else str(id) for index, id in enumerate(tokens)]
    else:
        detokenizer = tokenizer.detokenizer(keep_control=True)
        if tokenizer.vision:
            tokens = [id if id >= 0 else tokenizer.vision.marks[1] for id in tokens]
        pieces = list(map(detokenizer.push, tokens))
        pieces[-1] += detokenizer.flush()
    runs = [
        ("".join(piece for piece, _ in run), is_scored)
        for is_scored, run in groupby(zip(pieces, scored, strict=True), itemgetter(1))
    ]
    return Preview("".join(pieces), tokens, list(map(int, scored)), runs)
