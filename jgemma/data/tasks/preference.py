"""Preference pairs, for DPO."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jgemma.data.examples import Example, Examples
from jgemma.data.preparing import made
from jgemma.data.readers import Data, read_rows
from jgemma.data.scoring import Scorer
from jgemma.data.shapes import Columns, Conversation, Instruction
from jgemma.data.summary import Summary
from jgemma.data.tasks.rows import counted, each_row, has_text_prompt, prompt_of, turns_of
from jgemma.pools import Crew
from jgemma.text import Tokenizer
from jgemma.text.messages import Message


def is_preference(data: Data) -> bool:
    row = next((row for _, row in read_rows(data)), None)
    return isinstance(row, Mapping) and Columns(row).has("chosen") and Columns(row).has("rejected")


def pairs(
    data: Data,
    tokenizer: Tokenizer,
    max_length: int,
    date: datetime.date | None = None,
    crew: Crew | None = None,
) -> Examples:
    """Each example is the chosen conversation and then the rejected, scored on the last replies."""
    return made(functools.partial(_pairs, max_length), data, tokenizer, date, crew)


def _pairs(max_length: int, data: Data, tokenizer: Tokenizer, date: datetime.date) -> Examples:
    scorer, summary = Scorer(tokenizer, date), Summary(2 * max_length)  # A row holds both sides.

    def side(prompt: list[Message], reply: Any, is_text: bool) -> Example:
        turns = turns_of(reply, "assistant")
        # A side may repeat the conversation before its reply.
        *before, last = turns if any(turn["role"] == "user" for turn in turns) else prompt + turns
        if last["role"] != "assistant" or not (last["content"].strip() or "tool_calls" in last):
            return Example(np.zeros(0, np.int32), np.zeros(0, bool))
        messages = [*(turn | {"weight": 0} for turn in before), last]
        plain = (is_text or tokenizer.chat is None) and len(messages) == 2
        draft = scorer.draft(Instruction(messages, True) if plain else Conversation(messages))
        row = draft.finish(tokenizer.codec.encode([draft.text])[0])
        return Example(row.tokens, np.asarray(row.scored))

    def read(columns: Columns) -> list[Example]:
        is_text, prompt = has_text_prompt(columns), prompt_of(columns)
        replies = columns.take("chosen"), columns.take("rejected")
        return [side(prompt, x, is_text and isinstance(x, str)) for x in replies]

    kept, splits = [], []
    for place, sides in each_row(data, "dpo", read):
        summary.shapes["preference"] += 1
        cut = [Example(x.tokens[:max_length], x.scored[:max_length]) for x in sides]
        if not all(len(x.tokens) for x in sides):
            summary.drop(place, "a side is empty")
        elif not all(x.scored.any() for x in cut):
            summary.drop(place, f"the replies start past the limit of {max_length:,} tokens")
        else:
            if any(len(x.tokens) > max_length for x in sides):
                summary.change(place, f"cut to {max_length:,} tokens")
            shared = _shared(*cut)
            kept.append(Example(*(np.append(x, y[shared:]) for x, y in zip(*cut, strict=True))))
            splits.append((len(cut[0].tokens), shared))
    splits_array = np.array(splits, np.int32).reshape(-1, 2)
    return dataclasses.replace(counted(kept, summary), splits=splits_array)


def _shared(chosen: Example, rejected: Example) -> int:
    """How many first tokens are the same on both sides, and predict nothing that is scored."""
    most = min(int(side.scored.argmax()) for side in (chosen, rejected)) - 1
    return int(np.append(chosen.tokens[:most] == rejected.tokens[:most], False).argmin())
