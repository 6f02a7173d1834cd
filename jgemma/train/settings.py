"""The settings of a fine-tuning run, and their checks."""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

from jgemma.errors import JGemmaError

_UNITS = {"gib": 2**30, "gb": 10**9, "g": 2**30, "mib": 2**20, "mb": 10**6, "m": 2**20}
# The least value of each number. Those given as an int here must be whole.
_LEAST = {
    "rank": 1,
    "alpha": 1e-9,
    "epochs": 1e-9,
    "steps": 1,
    "batch_size": 1,
    "max_length": 2,
    "learning_rate": 0.0,
    "warmup": 0.0,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
    "save_every": 1,
    "keep": 1,
    "seed": 0,
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """docs/finetuning.md says what each one does."""

    method: str = "sft"
    rank: int | None = None
    alpha: float | None = None
    targets: Sequence[str] | None = None
    full: bool = False
    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    max_length: int | None = None
    packing: bool = True
    learning_rate: float | None = None
    warmup: float = 0.05
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    save_every: int = 500
    keep: int = 2
    seed: int = 0
    memory_limit: int | None = None

    @property
    def adapter_choices(self) -> list[str]:
        """The settings that were given and that shape new adapters."""
        return [name for name in ("rank", "alpha", "targets") if getattr(self, name)]

    @property
    def peak_rate(self) -> float:
        return (2e-5 if self.full else 2e-4) if self.learning_rate is None else self.learning_rate

    @classmethod
    def checked(cls, **given: Any) -> "Settings":
        """Settings from a user. None stands for the default."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in sorted(given.keys() - set(names)):
            near = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"They are {', '.join(names)}."
            raise JGemmaError(f"{name} is not a fine-tuning setting. {hint}")
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & _LEAST.keys():
            values[name] = _number(name, values[name])
        if "targets" in values:
            values["targets"] = _names(values["targets"])
        if "memory_limit" in values:
            values["memory_limit"] = _bytes(values["memory_limit"])
        settings = cls(**values)
        if settings.method != "sft":
            raise JGemmaError(f"method must be 'sft', not {settings.method!r}.")
        for name in ("packing", "full"):
            if not isinstance(value := getattr(settings, name), bool):
                raise JGemmaError(f"{name} must be True or False, not {value!r}.")
        if settings.full and (extra := settings.adapter_choices):
            raise JGemmaError(f"full trains every weight and no adapters, so leave {extra[0]} out.")
        if settings.epochs and settings.steps:
            raise JGemmaError("Give epochs or steps, not both.")
        return settings


def _number(name: str, value: Any) -> float:
    least = _LEAST[name]
    whole = isinstance(least, int)
    kind: Any = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value < math.inf:
        bound = "above 0" if 0 < least < 1 else f"of {least:g} or more"
        raise JGemmaError(f"{name} must be a {'whole ' * whole}number {bound}, not {value!r}.")
    return int(value) if whole else float(value)


def _names(targets: Any) -> list[str]:
    names = targets.split(",") if isinstance(targets, str) else list(targets)
    if not names or not all(isinstance(name, str) for name in names):
        raise JGemmaError(f"targets must name projections, such as q_proj; got {targets!r}.")
    return sorted({name.strip() for name in names})


def _bytes(limit: Any) -> int:
    """A size with its unit. A bare number is GiB, unless it is so large that it must be bytes."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]*)", str(limit).strip().lower())
    if not match or match[2] not in (*_UNITS, "") or not float(match[1]):
        raise JGemmaError(f"memory_limit must be a size such as 16GiB, not {limit!r}.")
    number = float(match[1])
    return int(number * _UNITS.get(match[2], 1 if number >= 2**20 else 2**30))
