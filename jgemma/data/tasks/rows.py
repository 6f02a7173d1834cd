"""What reading rows has in common, whichever the method."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jgemma.data.examples import CHECKED_ROWS, Example, Examples, check
from jgemma.data.readers import Data, located, read_rows
from jgemma.data.shapes import Columns, messages_of, system_turn
from jgemma.data.summary import Summary
from jgemma.errors import JGemmaError
from jgemma.text.messages import Message, brief, images_in

PROMPT = ("prompt", "messages", "conversations", "question", "instruction")
LABEL = ("label", "labels", "category", "class")
_NEEDS: dict[str, tuple[Any, str]] = {
    "dpo": ([["chosen"], ["rejected"]], "For DPO, a row needs `chosen` and `rejected`."),
    "classify": ([["text"], LABEL], "For classification, a row needs `text` and `label`."),
    "grpo": ([PROMPT], "For GRPO, a row needs a `prompt`."),
}


def each_row(data: Data, method: str, read: Callable[[Columns], Any]) -> Iterator[tuple[str, Any]]:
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


def counted(examples: list[Example], summary: Summary) -> Examples:
    for example in examples:
        summary.count(*example)
    return Examples.of(examples, summary)


def check_for(method: str | None, data: Data) -> None:
    """Refuse, with no model, data whose first rows lack what this method needs."""
    if method is None or method not in _NEEDS:
        return check(data)
    for _ in itertools.islice(each_row(data, method, lambda _: None), CHECKED_ROWS):
        pass


def turns_of(value: Any, role: str) -> list[Message]:
    if isinstance(value, str | Mapping):
        value = [value if isinstance(value, Mapping) else {"role": role, "content": value}]
    messages = messages_of(value)
    if images_in(messages):
        raise JGemmaError("Only supervised tuning takes images.")
    return messages


def has_text_prompt(columns: Columns) -> bool:
    return isinstance(next((columns.left[x] for x in PROMPT if x in columns.left), None), str)


def prompt_of(columns: Columns) -> list[Message]:
    opening = system_turn(columns)
    if not columns.has(*PROMPT):
        return opening
    asked = columns.take(*PROMPT)
    if isinstance(asked, str) and (given := columns.text("input", "context")).strip():
        asked += f"\n\n{given}"
    return opening + turns_of(asked, "user")
