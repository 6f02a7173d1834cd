"""Rows to examples: token sequences that fit the length limit, with their scored tokens marked."""

import datetime
import hashlib
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jgemma.config.vision import Vision
from jgemma.data.readers import Data, home_of, located, read_rows
from jgemma.data.scoring import Draft, Scorer
from jgemma.data.shapes import Document, Text, Tokens, recognise
from jgemma.data.summary import Summary
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer, pictures

_BATCH_CHARACTERS = 1 << 21
CHECKED_ROWS = 5000
_DEFAULT_LENGTH = 2048


class Example(NamedTuple):
    tokens: np.ndarray  # int32
    scored: np.ndarray  # bool: whether the token there is predicted. The first never is.


@dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """All examples end to end. Example i runs from `offsets[i]` to `offsets[i + 1]`."""

    tokens: np.ndarray
    scored: np.ndarray
    offsets: np.ndarray
    summary: Summary
    images: Sequence[Any] = ()
    """Their tokens have negative ids, as `jgemma.text.pictures` numbers them."""
    splits: np.ndarray | None = None
    """If each example is two documents: the first's length, and how much of it opens the second.

    That part is not repeated.
    """
    values: np.ndarray | None = None
    """A number for each example, such as its class."""

    @classmethod
    def of(
        cls, examples: Iterable[Example], summary: Summary, images: Sequence[Any] = ()
    ) -> "Examples":
        tokens, scored, offsets = bytearray(), bytearray(), array("q", [0])
        for example in examples:
            tokens += example.tokens.data
            scored += example.scored.data
            offsets.append(len(scored))
        flags = np.frombuffer(scored, bool)
        return cls(np.frombuffer(tokens, np.int32), flags, np.array(offsets), summary, images)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        span = slice(self.offsets[index], self.offsets[index + 1])
        return Example(self.tokens[span], self.scored[span])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def largest_id(self) -> int:
        return int(self.tokens.max())

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in (self.offsets, self.tokens, self.scored, self.splits, self.values):
            digest.update(b"" if part is None else part.ravel().data)
        for image in map(pictures.data_of, self.images):
            digest.update(image if isinstance(image, bytes) else image.tobytes())
        return digest.hexdigest()


def length_limit(max_length: int | None, context_length: int) -> int:
    """The limit to prepare with, for what the user asked and what the model can read."""
    if max_length is None:
        return min(_DEFAULT_LENGTH, context_length)
    if max_length > context_length:
        raise JGemmaError(
            f"max_length is {max_length:,}, but the model reads at most {context_length:,} tokens. "
            "To extend it, give that max_length to load."
        )
    return max_length


def check(data: Data) -> None:
    """Refuse a malformed row among the first. This needs no model, and is quick."""
    summary = Summary(max_length=0)
    for _ in itertools.islice(_documents(data, summary), CHECKED_ROWS):
        pass
    if not summary.rows:
        require_some(summary)


def stream_examples(
    data: Data,
    tokenizer: Tokenizer | None,
    summary: Summary,
    date: datetime.date | None,
    images: list[Any] | None = None,
) -> Iterator[Example]:
    """Examples in the data's order, counted in `summary` as they pass, and added to `images`."""
    images = [] if images is None else images
    if summary.max_length < 2:
        raise JGemmaError(f"max_length must be at least 2, not {summary.max_length}.")
    bos_id = tokenizer.bos_id if tokenizer else None
    for place, row in _tokenised(_documents(data, summary), tokenizer, summary, date):
        if row.images and tokenizer and tokenizer.vision:
            with located(place):
                row = _with_images(row, data, tokenizer.vision, images, summary.max_length)
        for example in _fitted(place, row, bos_id, summary):
            summary.count(*example)
            yield example


def require_some(summary: Summary) -> None:
    if not summary.rows:
        raise JGemmaError("The data has no rows.")
    if not summary.examples:
        lead = f"No row has a token to train on, with max_length={summary.max_length}."
        raise JGemmaError("\n".join([lead, *summary.notes()]))


def _with_images(row: Tokens, data: Data, vision: Vision, images: list[Any], limit: int) -> Tokens:
    home = home_of(data)
    # A path is from the data's own folder.
    sources = [
        home / x if isinstance(x, str) and not re.match("data:|https?:|~", x) else x
        for x in row.images
    ]
    tokens, counts = pictures.expanded(row.tokens, sources, vision, len(images))
    if (tokens[limit:] < 0).any():
        raise JGemmaError(f"The limit of {limit:,} tokens would cut an image. Raise max_length.")
    images += sources
    return Tokens(tokens, np.repeat(row.scored, counts) & (tokens >= 0))  # type: ignore[arg-type]


def _documents(data: Data, summary: Summary) -> Iterator[tuple[str, Document]]:
    for place, row in read_rows(data):
        with located(place):
            shape, document, unused = recognise(row)
        summary.shapes[shape] += 1
        summary.unused.update(unused)
        if emptiness := _emptiness(document):
            summary.drop(place, emptiness)
            continue
        turns = getattr(document, "messages", ())
        if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns):
            summary.change(place, "with an empty prompt")
        yield place, document


def _emptiness(document: Document) -> str:
    if isinstance(document, Tokens):
        return "" if len(document.tokens) > 1 else "fewer than two tokens"
    if isinstance(document, Text):
        return "" if document.text.strip() else "empty text"
    replies = (message for message in document.messages if message["role"] == "assistant")
    said = any(reply["content"].strip() or "tool_calls" in reply for reply in replies)
    return "" if said else "the reply is missing or empty"


def _tokenised(
    documents: Iterable[tuple[str, Document]],
    tokenizer: Tokenizer | None,
    summary: Summary,
    date: datetime.date | None,
) -> Iterator[tuple[str, Tokens]]:
    scorer = Scorer(tokenizer, date or datetime.date.today()) if tokenizer else None
    waiting: list[tuple[str, Draft]] = []

    def flush() -> Iterator[tuple[str, Tokens]]:
        if tokenizer and waiting:
            batch = tokenizer.codec.encode([draft.text for _, draft in waiting])
            for (place, draft), encoded in zip(waiting, batch, strict=True):
                with located(place):
                    row = draft.finish(encoded)
                yield place, row
            waiting.clear()

    size, limit = 0, 1 << 12  # Batches start small, so that a preview reads little.
    for place, document in documents:
        if isinstance(document, Tokens):
            yield from flush()
            yield place, document
            continue
        with located(place):
            if scorer is None:
                raise JGemmaError("The model has no tokenizer, so each row must give `tokens`.")
            draft = scorer.draft(document)
        if draft.note:
            summary.change(place, draft.note)
        waiting.append((place, draft))
        size += len(draft.text)
        if size >= limit:
            yield from flush()
            size, limit = 0, min(2 * limit, _BATCH_CHARACTERS)
    yield from flush()


def _fitted(place: str, row: Tokens, bos_id: int | None, summary: Summary) -> Iterator[Example]:
    limit = summary.max_length
    too_long = len(row.tokens) > limit
    if row.scored is None:
        if too_long:
            summary.change(place, f"split into windows of {limit:,} tokens")
        yield from _windows(row.tokens, limit, bos_id)
        return
    scored = row.scored[:limit].copy()
    scored[:1] = False
    if scored.any():
        if too_long:
            summary.change(place, f"cut to {limit:,} tokens")
        yield Example(row.tokens[:limit], scored)
    elif row.scored[limit:].any():
        summary.drop(
            place, f"the reply starts past the limit of {limit:,} tokens; raise max_length"
        )
    else:
        summary.drop(place, "no token is scored")


def _windows(tokens: np.ndarray, limit: int, bos_id: int | None) -> Iterator[Example]:
    """Each token is scored once. A window opens with BOS, or else with the token before it."""
    for start in range(0, len(tokens) - 1, limit - 1):
        window = tokens[start : start + limit].copy()
        if tokens[0] == bos_id:
            window[0] = bos_id
        yield Example(window, np.arange(len(window)) > 0)
