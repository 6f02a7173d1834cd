"""Documents to tokens, and which of those tokens training scores."""

import datetime
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jgemma.data.shapes import Conversation, Document, Instruction, Text, Tokens
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer
from jgemma.text.chat import Chat
from jgemma.text.codec import BREAK, Encoded, escape
from jgemma.text.messages import Message, images_in

_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


class Draft(NamedTuple):
    """Text to be encoded in a batch with others, and what to make of its ids."""

    text: str
    finish: Callable[[Encoded], Tokens]
    note: str = ""


class Scorer:
    def __init__(self, tokenizer: Tokenizer, date: datetime.date):
        self._tokenizer = tokenizer
        self._date = date
        self._eos = tokenizer.codec.vocabulary.names.get("eos_token", "")

    def draft(self, document: Document) -> Draft:
        tokenizer, chat = self._tokenizer, self._tokenizer.chat
        match document:
            case Text(text):
                return Draft(text, self._rendered if self._is_rendered(text) else self._plain)
            case Instruction([prompt, reply], True) if chat is None:
                return self._verbatim(prompt, reply, self._eos)
            case Instruction([prompt, reply], True) if self._is_rendered(prompt["content"]):
                return self._verbatim(prompt, reply, self._chat.turns.closer)
            case Instruction(messages) if chat is None:
                return self._with_headings(messages)
            case Instruction(messages):
                return self.draft(Conversation(messages))
            case Conversation(messages, tools):
                chat = tokenizer.require_chat()
                weights = [m.get("weight", 1) for m in messages if m["role"] == "assistant"]
                folded = chat.folds_tools(messages, tools)
                return Draft(
                    chat.render(messages, tools, date=self._date),
                    lambda x: self._replies(x, weights)._replace(images=images_in(messages)),
                    "with tools written as JSON text, as the template has none" if folded else "",
                )
        raise TypeError(f"{type(document).__name__} has no text.")

    @cached_property
    def _chat(self) -> Chat:
        return self._tokenizer.require_chat()

    def _is_rendered(self, text: str) -> bool:
        if not self._tokenizer.has_chat:
            return False
        turns = self._chat.turns
        ends_a_reply = turns.opener in text and text.rstrip().endswith(turns.closer)
        return ends_a_reply or self._chat.is_rendered(text)

    def _replies(self, encoded: Encoded, weights: list[int]) -> Tokens:
        spans = self._chat.replies(encoded)
        if not all(weights):
            if len(spans) != len(weights):
                raise JGemmaError(
                    f"The chat template writes these {len(weights)} assistant messages as "
                    f"{len(spans)} replies, so they cannot be scored apart. Give each its own turn."
                )
            spans = [span for span, weight in zip(spans, weights, strict=True) if weight]
        return _with_spans(encoded.ids, spans)

    def _rendered(self, encoded: Encoded) -> Tokens:
        return self._replies(Encoded(self._tokenizer.with_bos(encoded.ids), []), [])

    def _plain(self, encoded: Encoded) -> Tokens:
        return Tokens(np.array(self._ended(self._tokenizer.with_bos(encoded.ids)), np.int32), None)

    def _verbatim(self, prompt: Message, reply: Message, end: str) -> Draft:
        """The prompt gets the ids that it gets when generating, whatever follows it."""

        def finish(encoded: Encoded) -> Tokens:
            start = self._tokenizer.with_bos(encoded.ids[: encoded.breaks[0]])
            ids = start + encoded.ids[encoded.breaks[0] :]
            return _with_spans(ids, [(len(start), len(ids))])

        end = "" if reply["content"].rstrip().endswith(end.strip()) else end
        return Draft(prompt["content"] + BREAK + reply["content"] + end, finish)

    def _with_headings(self, messages: list[Message]) -> Draft:
        """A break is put on each side of each reply, and the breaks then say where replies are."""
        parts = [""]  # What is read and what is written, in turn.
        for message in messages:
            content = escape(message["content"], self._tokenizer.codec.control_pattern)
            parts[-1] += _HEADINGS[message["role"]]
            if message["role"] == "assistant":
                parts += [content + self._eos, ""]
            else:
                parts[-1] += content + "\n\n"
        # Escaping adds breaks of its own, so count to find the one that ends each part.
        last_breaks = np.cumsum([part.count(BREAK) + 1 for part in parts[:-1]]) - 1

        def finish(encoded: Encoded) -> Tokens:
            start = self._tokenizer.with_bos([])
            edges = [len(start) + encoded.breaks[index] for index in last_breaks]
            return _with_spans(start + encoded.ids, list(zip(edges[::2], edges[1::2], strict=True)))

        return Draft(BREAK.join(parts), finish)

    def _ended(self, ids: list[int]) -> list[int]:
        eos = self._tokenizer.eos_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]


def _with_spans(ids: list[int], spans: list[tuple[int, int]]) -> Tokens:
    scored = np.zeros(len(ids), bool)
    for start, end in spans:
        scored[start:end] = True
    return Tokens(np.array(ids, np.int32), scored)
