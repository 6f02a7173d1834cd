"""Rows that are not for next-token training: preference pairs, labelled texts and prompts."""

import dataclasses
import datetime
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jgemma.data.examples import CHECKED_ROWS, Example, Examples, check, require_some
from jgemma.data.readers import Data, located, read_rows
from jgemma.data.scoring import Scorer
from jgemma.data.shapes import Columns, Conversation, Instruction, messages_of, system_turn
from jgemma.data.summary import Summary
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer
from jgemma.text.codec import escape
from jgemma.text.messages import Message, brief, images_in

_PROMPT = ("prompt", "messages", "conversations", "question", "instruction")
_LABEL = ("label", "labels", "category", "class")
_MOST_CLASSES = 10_000
_NEEDS: dict[str, tuple[Any, str]] = {
    "dpo": ([["chosen"], ["rejected"]], "For DPO, a row needs `chosen` and `rejected`."),
    "classify": ([["text"], _LABEL], "For classification, a row needs `text` and `label`."),
    "grpo": ([_PROMPT], "For GRPO, a row needs a `prompt`."),
}


def _each(data: Data, method: str, read: Callable[[Columns], Any]) -> Iterator[tuple[str, Any]]:
    place = None
    for place, row in read_rows(data):
        with located(place):
            if not isinstance(row, Mapping):
                raise JGemmaError(f"A row should be an object, not {brief(row)}.")
            columns, (needed, message) = Columns(row), _NEEDS[method]
            if not all(columns.has(*names) for names in needed):
                raise JGemmaError(message)
            found = read(columns)
        yield place, found
    if place is None:
        raise JGemmaError("The data has no rows.")


def _counted(examples: list[Example], summary: Summary) -> Examples:
    for example in examples:
        summary.count(*example)
    require_some(summary)
    return Examples.of(examples, summary)


def check_for(method: str | None, data: Data) -> None:
    """Refuse, with no model, data whose first rows lack what this method needs."""
    if method is None or method not in _NEEDS:
        return check(data)
    for _ in itertools.islice(_each(data, method, lambda _: None), CHECKED_ROWS):
        pass


def _messages(value: Any, role: str) -> list[Message]:
    if isinstance(value, str | Mapping):
        value = [value if isinstance(value, Mapping) else {"role": role, "content": value}]
    messages = messages_of(value)
    if images_in(messages):
        raise JGemmaError("Only supervised tuning takes images.")
    return messages


def _prompt(columns: Columns) -> list[Message]:
    opening = system_turn(columns)
    if not columns.has(*_PROMPT):
        return opening
    asked = columns.take(*_PROMPT)
    if isinstance(asked, str) and (given := columns.text("input", "context")).strip():
        asked += f"\n\n{given}"
    return opening + _messages(asked, "user")


def is_preference(data: Data) -> bool:
    row = next((row for _, row in read_rows(data)), None)
    return isinstance(row, Mapping) and Columns(row).has("chosen") and Columns(row).has("rejected")


def pairs(
    data: Data, tokenizer: Tokenizer, max_length: int, date: datetime.date | None = None
) -> Examples:
    """Each example is the chosen conversation and then the rejected, scored on the last replies."""
    scorer, summary = Scorer(tokenizer, date or datetime.date.today()), Summary(max_length)

    def side(prompt: list[Message], reply: Any) -> Example:
        turns = _messages(reply, "assistant")
        # A side may repeat the conversation before its reply.
        *before, last = turns if any(turn["role"] == "user" for turn in turns) else prompt + turns
        if last["role"] != "assistant" or not (last["content"].strip() or "tool_calls" in last):
            return Example(np.zeros(0, np.int32), np.zeros(0, bool))
        messages = [*(turn | {"weight": 0} for turn in before), last]
        plain = tokenizer.chat is None and len(messages) == 2
        draft = scorer.draft(Instruction(messages, True) if plain else Conversation(messages))
        row = draft.finish(tokenizer.codec.encode([draft.text])[0])
        return Example(row.tokens, np.asarray(row.scored))

    def read(columns: Columns) -> list[Example]:
        prompt = _prompt(columns)
        return [side(prompt, columns.take(name)) for name in ("chosen", "rejected")]

    kept, splits = [], []
    for place, sides in _each(data, "dpo", read):
        summary.shapes["preference"] += 1
        cut = [Example(x.tokens[:max_length], x.scored[:max_length]) for x in sides]
        if not all(len(x.tokens) for x in sides):
            summary.drop(place, "a side is empty")
        elif not all(x.scored.any() for x in cut):
            summary.drop(place, f"the replies start past the limit of {max_length:,} tokens")
        else:
            if any(len(x.tokens) > max_length for x in sides):
                summary.change(place, f"cut to {max_length:,} tokens")
            kept.append(Example(*map(np.concatenate, zip(*cut, strict=True))))
            splits.append(len(cut[0].tokens))
    summary.max_length *= 2  # A row holds both sides.
    return dataclasses.replace(_counted(kept, summary), splits=np.array(splits))


def text_example(text: str, tokenizer: Tokenizer, max_length: int) -> Example:
    tokens = np.array(tokenizer.encode(escape(text, tokenizer.codec.control_pattern)), np.int32)
    if not text.strip():
        raise JGemmaError("The text is empty.")
    return Example(tokens[:max_length], np.zeros(min(len(tokens), max_length), bool))


def labelled(
    data: Data, tokenizer: Tokenizer, max_length: int, labels: Sequence[str] | None = None
) -> tuple[Examples, tuple[str, ...]]:
    """Examples whose `values` are their classes' numbers, and the classes' names.

    Without `labels` they are found. Any label that is a fraction makes it regression, with one.
    """

    def read(columns: Columns) -> tuple[Example, str]:
        label = columns.take(*_LABEL)
        if not isinstance(label, str | numbers.Real) or not str(label).strip():
            raise JGemmaError(f"A label is a name or a number, not {brief(label)}.")
        return text_example(columns.text("text"), tokenizer, max_length + 1), str(label).strip()

    places, rows = zip(*_each(data, "classify", read), strict=True)
    summary, names = Summary(max_length), [name for _, name in rows]
    labels = tuple(labels or _classes(set(names)))
    numbers_of, values = {name: number for number, name in enumerate(labels)}, []
    for place, (example, name) in zip(places, rows, strict=True):
        value = _number(name) if len(labels) == 1 else numbers_of.get(name)
        if value is None:
            known = "numbers" if len(labels) == 1 else brief(list(labels))
            raise JGemmaError(f"{place}: The label {name!r} is not among the model's, {known}.")
        values.append(value)
        summary.shapes["labelled text"] += 1
        if len(example.tokens) > max_length:
            summary.change(place, f"cut to {max_length:,} tokens")
    cut = [Example(x.tokens[:max_length], x.scored[:max_length]) for x, _ in rows]
    return dataclasses.replace(_counted(cut, summary), values=np.array(values, np.float32)), labels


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


class Prompt(NamedTuple):
    tokens: np.ndarray
    given: Any
    """As the row has it: text, or messages."""
    columns: dict[str, Any]
    """The row's others, for reward functions."""


def prompts(data: Data, tokenizer: Tokenizer, max_length: int) -> tuple[list[Prompt], Summary]:
    """Those of up to `max_length` tokens."""

    def read(columns: Columns) -> Prompt:
        is_text = isinstance(next(columns.left[x] for x in _PROMPT if x in columns.left), str)
        messages = _prompt(columns)
        if messages[-1]["role"] == "assistant":
            raise JGemmaError("The prompt already ends with a reply.")
        ids = tokenizer.encode_prompt(
            messages[0]["content"] if is_text and len(messages) == 1 else messages
        )
        return Prompt(
            np.array(ids, np.int32), messages[-1]["content"] if is_text else messages, columns.left
        )

    kept, summary = [], Summary(max_length)
    for place, prompt in _each(data, "grpo", read):
        summary.shapes["prompt"] += 1
        if len(prompt.tokens) > max_length:
            summary.drop(place, f"the prompt is over {max_length:,} tokens; raise max_length")
        else:
            kept.append(prompt)
            summary.count(prompt.tokens, np.zeros(0))
    require_some(summary)
    return kept, summary
