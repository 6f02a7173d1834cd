"""Labelled texts, for classification and regression."""

import dataclasses
import datetime
import functools
import numbers
from collections.abc import Sequence

import numpy as np

from jgemma.data.examples import Example, Examples
from jgemma.data.preparing import made
from jgemma.data.readers import Data
from jgemma.data.shapes import Columns
from jgemma.data.summary import Summary
from jgemma.data.tasks.rows import LABEL, counted, each_row
from jgemma.errors import JGemmaError
from jgemma.pools import Crew
from jgemma.text import Tokenizer
from jgemma.text.codec import escape
from jgemma.text.messages import brief

_MOST_CLASSES = 10_000


def text_example(text: str, tokenizer: Tokenizer, max_length: int) -> Example:
    tokens = np.array(tokenizer.encode(escape(text, tokenizer.codec.control_pattern)), np.int32)
    if not text.strip():
        raise JGemmaError("The text is empty.")
    return Example(tokens[:max_length], np.zeros(min(len(tokens), max_length), bool))


def labelled(
    data: Data,
    tokenizer: Tokenizer,
    max_length: int,
    labels: Sequence[str] | None = None,
    crew: Crew | None = None,
) -> tuple[Examples, tuple[str, ...]]:
    """Examples whose `values` are their classes' numbers, and the classes' names.

    Without `labels` they are found. Any label that is a fraction makes it regression, with one.
    """
    labels = tuple(labels or _classes({name for _, name in each_row(data, "classify", _label)}))
    return made(functools.partial(_texts, max_length, labels), data, tokenizer, None, crew), labels


def _label(columns: Columns) -> str:
    label = columns.take(*LABEL)
    if not isinstance(label, str | numbers.Real) or not str(label).strip():
        raise JGemmaError(f"A label is a name or a number, not {brief(label)}.")
    return str(label).strip()


def _texts(
    max_length: int, labels: tuple[str, ...], data: Data, tokenizer: Tokenizer, _: datetime.date
) -> Examples:
    summary, numbers_of = Summary(max_length), {name: at for at, name in enumerate(labels)}

    def read(columns: Columns) -> tuple[Example, float]:
        name = _label(columns)
        if (value := _number(name) if len(labels) == 1 else numbers_of.get(name)) is None:
            known = "numbers" if len(labels) == 1 else brief(list(labels))
            raise JGemmaError(f"The label {name!r} is not among the model's, {known}.")
        return text_example(columns.text("text"), tokenizer, max_length + 1), value

    kept, values = [], []
    for place, (example, value) in each_row(data, "classify", read):
        summary.shapes["labelled text"] += 1
        if len(example.tokens) > max_length:
            summary.change(place, f"cut to {max_length:,} tokens")
        kept.append(Example(example.tokens[:max_length], example.scored[:max_length]))
        values.append(value)
    return dataclasses.replace(counted(kept, summary), values=np.array(values, np.float32))


def _number(text: str) -> float | None:
    try:
        return float(text) if np.isfinite(float(text)) else None
    except ValueError:
        return None


def _classes(names: set[str]) -> list[str]:
    values = {name: value for name in names if (value := _number(name)) is not None}
    if len(values) == len(names) and not all(x.is_integer() for x in values.values()):
        return ["value"]
    if not 2 <= len(names) <= _MOST_CLASSES:
        raise JGemmaError(
            f"The data has {len(names):,} labels; a classifier takes 2 to {_MOST_CLASSES:,}."
        )
    return sorted(names, key=lambda name: (values.get(name, np.inf), name))
