"""What a method gives the one loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jgemma.data import Batch
from jgemma.modules import Decoder
from jgemma.train.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Course:
    decoder: Decoder
    """With whatever the method adds to it."""
    loss: Callable[..., Any]
    """Of a decoder, a batch and a `Recompute`: a sum, and the number of its terms."""
    schedule: Schedule
    fingerprint: str
    """Of the data."""
    like: Batch
    """A batch of the right shapes."""
    batch: Callable[[int, Callable[[], Decoder]], tuple[Batch, dict[str, float]]]
    """That of a step, and anything to log with it. It may ask for the decoder as it is now."""
    examiner: Callable[[Any], Callable[[Decoder], dict[str, float]]]
    """Prepares held-out data, and returns what scores a decoder on it."""
    needs_weights: bool = False
    """Whether `batch` asks for the decoder, and so has to wait for the step before."""
