"""The shapes that rows come in, each turned into one of a few kinds of document."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jgemma.errors import JGemmaError
from jgemma.text.codec import check_unicode
from jgemma.text.messages import (
    IMAGE,
    Message,
    Tools,
    brief,
    clean_messages,
    clean_tools,
    images_in,
    parsed,
)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Tools = None


class Instruction(NamedTuple):
    """A conversation that can also be written for a model with no chat template."""

    messages: list[Message]
    verbatim: bool = False  # For such a model, the row's own text is the whole format.


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray | None
    images: Sequence[Any] = ()
    """One for each placeholder among the tokens."""


Document = Conversation | Instruction | Text | Tokens


class Columns:
    """A row's fields, by lower-case name. It remembers which of them were never taken."""

    def __init__(self, row: Mapping[Any, Any]):
        self.left: dict[str, Any] = {}
        for key, value in row.items():
            if value is None or (isinstance(value, float) and math.isnan(value)):
                continue
            if (name := str(key).strip().lower()) in self.left:
                raise JGemmaError(f"The row has two columns named `{name}`.")
            self.left[name] = value

    def has(self, *names: str) -> bool:
        return not self.left.keys().isdisjoint(names)

    def take(self, *names: str) -> Any:
        """The first of these columns that the row has."""
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def text(self, *names: str) -> str:
        name = next(filter(self.has, names), "")
        value = self.left.pop(name, "")
        if isinstance(value, int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            raise JGemmaError(f"`{name}` should be text, not {brief(value)}.")
        return check_unicode(value)


_CONVERSATION = ("messages", "conversations", "conversation")
_SYSTEM = ("system", "system_prompt")
_REPLY = ("output", "completion", "response", "answer")
_MASK = ("scored", "completion_mask", "assistant_masks")
TELLING_COLUMNS = frozenset(
    [*_CONVERSATION, *_REPLY, "text", "prompt", "question", "instruction", "chosen", "rejected"]
)
"""Names that mark a table's row as its header."""


def _conversation(columns: Columns, turns: Any) -> Conversation:
    messages = messages_of(parsed(turns))
    for message in messages:
        check_unicode(message["content"])
        if message.get("weight", 1) not in (0, 1):
            raise JGemmaError(
                f"A message's `weight` must be 0 or 1, not {brief(message['weight'])}."
            )
    _place_images(messages, columns.take("images", "image"))
    if messages[0]["role"] != "system":
        messages = [*system_turn(columns), *messages]
    return Conversation(messages, clean_tools(columns.take("tools", "functions")))


def _gemini(columns: Columns) -> Conversation:
    def message(turn: Any, role: Any = None) -> Message:
        parts = turn.get("parts") if isinstance(turn, Mapping) else None
        if not isinstance(parts, list) or not all(
            isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts
        ):
            raise JGemmaError(f"Each of `contents` needs `parts` of text alone, not {brief(turn)}.")
        text = "".join(part["text"] for part in parts)
        return {"role": role or turn.get("role", "user"), "content": text}

    turns = parsed(columns.take("contents"))
    messages = [message(turn) for turn in (turns if isinstance(turns, list) else [turns])]
    if system := parsed(columns.take("systeminstruction", "system_instruction")):
        messages.insert(0, message(system, "system"))
    return _conversation(columns, messages)


def _place_images(messages: list[Message], column: Any) -> None:
    """Give the row's own images to its empty image parts, or to its `<image>` tags."""
    given = [] if column is None else list(column) if isinstance(column, list | tuple) else [column]
    if given and not images_in(messages):
        for message in messages:
            message["images"] = [None] * message["content"].count("<image>")
            message["content"] = message["content"].replace("<image>", IMAGE)
    if (empty := sum(source is None for source in images_in(messages))) != len(given):
        raise JGemmaError(
            f"The row has {len(given)} images, and its messages have places for {empty}."
        )
    for message in messages:
        if "images" in message:
            message["images"] = [given.pop(0) if x is None else x for x in message["images"]]


def messages_of(turns: Any) -> list[Message]:
    """From OpenAI's form or ShareGPT's."""
    return clean_messages(list(map(_from_sharegpt, turns)) if isinstance(turns, list) else turns)


def _from_sharegpt(turn: Any) -> Any:
    if not isinstance(turn, Mapping) or "from" not in turn:
        return turn
    if turn["from"] == "function_call":
        return {**turn, "role": "assistant", "tool_calls": turn.get("value")}
    return {**turn, "role": turn["from"], "content": turn.get("value")}


def system_turn(columns: Columns) -> list[Message]:
    text = columns.text(*_SYSTEM)
    return [{"role": "system", "content": text}] if text.strip() else []


def _exchange(ask: Any, reply: Any) -> list[Message]:
    return [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]


def _instruction(columns: Columns) -> Instruction:
    history = parsed(columns.take("history")) or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history
    ):
        raise JGemmaError(f"`history` should be a list of [prompt, reply], not {brief(history)}.")
    earlier = [message for pair in history for message in _exchange(*pair)]
    parts = map(columns.text, ("instruction", "prompt", "question", "input", "context"))
    last = _exchange("\n\n".join(filter(str.strip, parts)), columns.text(*_REPLY))
    return Instruction(clean_messages([*system_turn(columns), *earlier, *last]))


def _completion(columns: Columns) -> Document:
    if not isinstance(columns.left["prompt"], list):
        messages = _instruction(columns).messages
        return Instruction(messages, verbatim=len(messages) == 2)
    prompt = _conversation(columns, columns.take("prompt"))
    reply = columns.take(*_REPLY)
    reply = reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
    unscored = [message | {"weight": 0} for message in prompt.messages]
    return Conversation([*unscored, *clean_messages(reply)], prompt.tools)


def _tokens(columns: Columns) -> Tokens:
    def numbers(*names: str, like: np.ndarray | None = None) -> np.ndarray:
        name = next(filter(columns.has, names))
        value = columns.take(name)
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.zeros(())
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
            raise JGemmaError(f"`{name}` should be a list of whole numbers, not {brief(value)}.")
        if like is not None and len(array) != len(like):
            raise JGemmaError(f"`{name}` has {len(array)} entries for {len(like)} tokens.")
        return array

    tokens, scored = numbers("input_ids", "tokens"), None
    if ((tokens < 0) | (tokens > np.iinfo(np.int32).max)).any():
        raise JGemmaError("A token id is negative or too large.")
    if columns.has("labels"):
        labels = numbers("labels", like=tokens)
        scored = labels >= 0
        if (labels != tokens)[scored].any():
            raise JGemmaError("Each of `labels` should be -100 or the token there, not shifted.")
    elif columns.has(*_MASK):
        scored = numbers(*_MASK, like=tokens) != 0
    if columns.has("attention_mask"):
        real = numbers("attention_mask", like=tokens) != 0
        tokens, scored = tokens[real], None if scored is None else scored[real]
    return Tokens(tokens.astype(np.int32), scored)


def _has_tokens(columns: Columns) -> bool:
    # Beside text, a column named `tokens` is often just a count.
    return columns.has("input_ids") or not isinstance(columns.left.get("tokens", 0), int)


def _preference(columns: Columns) -> Document:
    raise JGemmaError(
        "The row is a preference pair (`chosen` and `rejected`). Use method=dpo, or make the "
        "chosen reply the row's completion or last message."
    )


class Shape(NamedTuple):
    name: str
    fits: Callable[[Columns], bool]
    read: Callable[[Columns], Document]


# The first that fits is used.
SHAPES = (
    Shape("tokens", _has_tokens, _tokens),
    Shape("messages", lambda c: c.has("messages"), lambda c: _conversation(c, c.take("messages"))),
    Shape("preference", lambda c: c.has("chosen") and c.has("rejected"), _preference),
    Shape(
        "ShareGPT",
        lambda c: c.has(*_CONVERSATION),
        lambda c: _conversation(c, c.take(*_CONVERSATION)),
    ),
    Shape("Alpaca", lambda c: c.has("instruction") and c.has(*_REPLY), _instruction),
    Shape("prompt/completion", lambda c: c.has("prompt") and c.has(*_REPLY), _completion),
    Shape("question/answer", lambda c: c.has("question", "input") and c.has(*_REPLY), _instruction),
    Shape("Gemini", lambda c: c.has("contents") and not c.has("text"), _gemini),
    Shape("text", lambda c: c.has("text"), lambda c: Text(c.text("text"))),
)


def recognise(row: Any) -> tuple[str, Document, list[str]]:
    """A row's shape, its document, and the columns with content that were not used."""
    if not isinstance(row, Mapping):
        raise JGemmaError(f'A row should be an object such as {{"text": ...}}, not {brief(row)}.')
    columns = Columns(row)
    for shape in SHAPES:
        if shape.fits(columns):
            document = shape.read(columns)
            unused = [n for n, value in columns.left.items() if not isinstance(value, str) or value]
            return shape.name, document, unused
    found = ", ".join(f"`{name}`" for name in list(columns.left)[:12]) or "no columns"
    raise JGemmaError(
        f"The row has values for {found}. It needs `messages`, `conversations`, `instruction` and "
        "`output`, `prompt` and `completion`, `question` and `answer`, `text` or `tokens`. "
        "For other names, give --columns, such as prompt=Title,completion=Body."
    )
