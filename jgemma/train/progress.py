"""What the user sees while a run goes: a live bar on a terminal, and occasional lines in a log."""

import datetime
import time
from collections import deque
from typing import Any, Self

import rich.progress

from jgemma.console import console, say

_LOG_SECONDS = 10


class Progress:
    def __init__(self, done: int, total: int):
        self._total = total
        self._live = console.is_terminal or console.is_jupyter
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(24),
            rich.progress.TextColumn("{task.description}"),
            console=console,
            disable=not self._live,
        )
        self._task = self._bar.add_task(f"step {done}/{total}", total=total, completed=done)
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._logged = -float("inf")

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._live:
            self._bar.stop()

    def update(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        self._recent.append((tokens, seconds))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        left = datetime.timedelta(0, round((self._total - step) * seconds / len(self._recent)))
        speed = f"{tokens / seconds:,.0f} tokens/s"
        line = f"step {step}/{self._total}  loss {loss:.4f}  {speed}  {left} left"
        if self._live:
            self._bar.update(self._task, completed=step, description=line)
        elif step == self._total or time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            say(line)
