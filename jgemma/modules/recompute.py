"""Trading time for memory in the backward pass."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Recompute:
    layers: int = 0
    """This many blocks keep only their input, and run again in the backward pass."""
