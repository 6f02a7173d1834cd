"""Finding the function calls in a reply, as each family writes them."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

# With control tokens hidden, a call begins with one of these.
OPENERS = ("{", "[{", "call:", "<tool_call>", "```json", "```tool")

_GEMMA4_CALL = re.compile(r"<\|tool_call>call:([^{]+)(\{.*?\})<tool_call\|>", re.DOTALL)
_GEMMA4_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:]+):")
_OBJECT_START = re.compile(r'\{\s*"')


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def find_calls(text: str, names: Collection[str]) -> list[Call]:
    """The calls to `names` in a reply that was decoded with its control tokens."""
    found: list[Any] = [
        {"name": name, "arguments": _gemma4_arguments(arguments)}
        for name, arguments in _GEMMA4_CALL.findall(text)
    ]
    calls = (
        Call(each.get("name"), each.get("arguments", each.get("parameters", {})))
        for each in found or _json_objects(text)
    )
    return [
        call
        for call in calls
        if isinstance(call.name, str) and call.name in names and isinstance(call.arguments, dict)
    ]


def _gemma4_arguments(text: str) -> Any:
    """They are JSON, but with bare keys and a control token for the quotation mark."""
    pieces = text.split(_GEMMA4_QUOTE)
    pieces[::2] = [_BARE_KEY.sub(lambda key: f"{json.dumps(key[1])}:", x) for x in pieces[::2]]
    pieces[1::2] = [json.dumps(string) for string in pieces[1::2]]
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads("".join(pieces))
    return None


def _json_objects(text: str) -> list[Any]:
    objects, at = [], 0
    while start := _OBJECT_START.search(text, at):
        try:
            value, at = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            break  # An object inside a broken one is not a call.
        objects.append(value)
    return objects
