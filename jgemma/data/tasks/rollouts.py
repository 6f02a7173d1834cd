"""Prompts, for GRPO."""

from typing import Any, NamedTuple

import numpy as np

from jgemma.data.examples import require_some
from jgemma.data.readers import Data
from jgemma.data.shapes import Columns
from jgemma.data.summary import Summary
from jgemma.data.tasks.rows import each_row, has_text_prompt, prompt_of
from jgemma.errors import JGemmaError
from jgemma.text import Tokenizer


class Prompt(NamedTuple):
    tokens: np.ndarray
    given: Any
    """As the row has it: text, or messages."""
    columns: dict[str, Any]
    """The row's others, for reward functions."""


def prompts(data: Data, tokenizer: Tokenizer, max_length: int) -> tuple[list[Prompt], Summary]:
    """Those of up to `max_length` tokens."""

    def read(columns: Columns) -> Prompt:
        is_text = has_text_prompt(columns)
        messages = prompt_of(columns)
        if messages[-1]["role"] == "assistant":
            raise JGemmaError("The prompt already ends with a reply.")
        ids = tokenizer.encode_prompt(
            messages[0]["content"] if is_text and len(messages) == 1 else messages
        )
        return Prompt(
            np.array(ids, np.int32), messages[-1]["content"] if is_text else messages, columns.left
        )

    kept, summary = [], Summary(max_length)
    for place, prompt in each_row(data, "grpo", read):
        summary.shapes["prompt"] += 1
        if len(prompt.tokens) > max_length:
            summary.drop(place, f"the prompt is over {max_length:,} tokens; raise max_length")
        else:
            kept.append(prompt)
            summary.count(prompt.tokens, np.zeros(0))
    require_some(summary)
    return kept, summary
