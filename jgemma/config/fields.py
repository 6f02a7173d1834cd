"""Checked reads from config.json."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jgemma.errors import JGemmaError


class Fields:
    """One JSON object. As in transformers, absent means the default and null means none."""

    def __init__(self, values: Any, defaults: Mapping[str, Any] | None = None, place: str = ""):
        if not isinstance(values, Mapping):
            raise JGemmaError(f"config.json: {place or 'the file '}must be a JSON object.")
        self.values = {**(defaults or {}), **values}
        self.place = place

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def refuse(self, name: str, reason: str) -> JGemmaError:
        value = json.dumps(self.get(name))[:100]
        return JGemmaError(f"config.json: {self.place}{name} is {value}, but {reason}.")

    def count(self, name: str, default: int | None = None) -> int:
        value = default if self.get(name) is None else self.get(name)
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise self.refuse(name, "it must be a positive whole number")
        return value

    def require(self, supported: Mapping[str, Any]) -> None:
        """Each of these fields must be absent or have this value."""
        for name, only in supported.items():
            if self.get(name) not in (None, only):
                raise self.refuse(name, f"jgemma supports only {str(only).lower()}")

    def amount(self, name: str) -> int:
        """A count that may be zero or absent."""
        return self.count(name) if self.get(name) else 0

    def each(self, name: str, layers: int, allowed: Callable[[Any], bool]) -> list[Any]:
        """A number for each layer, from a list of them or from one for all."""
        values = (
            self.get(name)
            if isinstance(self.get(name), list)
            else [self.get(name)] * min(layers, 10**4)
        )
        if len(values) != layers or not all(
            isinstance(x, int | float) and allowed(x) for x in values
        ):
            raise self.refuse(name, f"it needs a sound number for each of {layers} layers")
        return values

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.get(name) is None else self.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise self.refuse(name, "it must be a positive number")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def one_of(self, name: str, choices: Mapping[str, Any]) -> Any:
        if not isinstance(self.get(name), str) or self.get(name) not in choices:
            raise self.refuse(name, f"jgemma knows only {', '.join(choices)}")
        return choices[self.get(name)]
