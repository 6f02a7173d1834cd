"""How long a run is, how large its batches are, and the learning rate at each step."""

import dataclasses
import math
from typing import Any

from jgemma import data, sharding
from jgemma.train.settings import Settings

DEFAULT_BATCH_TOKENS = 8192
_ENOUGH_UPDATES = 50
_SHORTEST_ROW = 256
_ROW_MULTIPLE = 128


@dataclasses.dataclass(frozen=True)
class Schedule:
    batch_size: int
    length: int
    steps: int
    warmup_steps: int
    peak_rate: float
    fall: str = "linear"

    @classmethod
    def of(cls, settings: Settings, batch_size: int, length: int, steps: int) -> "Schedule":
        warmup = round(settings.warmup * steps if settings.warmup < 1 else settings.warmup)
        return cls(batch_size, length, steps, warmup, settings.peak_rate, settings.schedule)

    def learning_rate(self, step: int) -> float:
        """A linear rise and then a fall. It is above zero from the first step (1) to the last."""
        rising = step / (self.warmup_steps + 1)
        falling = (self.steps + 1 - step) / max(self.steps - self.warmup_steps, 1)
        if self.fall != "linear":
            falling = 1 if self.fall == "constant" else math.sin(min(falling, 1) * math.pi / 2) ** 2
        return self.peak_rate * min(rising, falling)


def row_length(examples: data.Examples, limit: int, packing: bool = True) -> int:
    """Rows that hold the longest example, in few enough sizes for the compile cache to hit."""
    if not packing:  # Nothing else would fill the rest.
        return min(examples.longest + -examples.longest % _ROW_MULTIPLE, limit)
    return min(max(1 << (examples.longest - 1).bit_length(), _SHORTEST_ROW), limit)


def lay_out(examples: data.Examples, settings: Settings, mesh: Any = None) -> tuple[Schedule, Any]:
    """The schedule, and a grain data set with this host's rows of each step's batch."""
    limit, devices = examples.summary.max_length, sharding.ways(mesh, *sharding.ROWS)
    fixed = settings.packing and settings.max_length
    length = limit if fixed else row_length(examples, limit, settings.packing)

    def rows(epochs: int) -> Any:
        options: dict[str, Any] = {"packing": settings.packing, "seed": settings.seed}
        return data.pack(examples, length=length, epochs=epochs, **options)

    epoch_rows = len(rows(1))
    batch_size = settings.batch_size or default_batch_size(length, epoch_rows, devices)
    if settings.steps:
        row_count = settings.steps * batch_size
    else:
        row_count = math.ceil(epoch_rows * (settings.epochs or 1))
    every = rows(math.ceil(row_count / epoch_rows))[:row_count]
    batches = data.batches(every, batch_size, sharding.own_rows(batch_size, mesh))
    return Schedule.of(settings, batch_size, length, len(batches)), batches


def default_batch_size(length: int, epoch_rows: float = math.inf, devices: int = 1) -> int:
    """A power of two, so that it splits evenly; smaller when an epoch would have few updates.

    `devices` share the rows, and each gets that many.
    """
    rows = max(min(DEFAULT_BATCH_TOKENS / length, epoch_rows / devices / _ENOUGH_UPDATES), 1)
    return devices << int(math.log2(rows))
