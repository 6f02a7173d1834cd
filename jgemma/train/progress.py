"""What the user sees while a run goes: a live bar on a terminal, and occasional lines in a log."""

import datetime
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import rich.progress

from jgemma.console import console, say
from jgemma.train.plot import loss_plot

_LOG_SECONDS = 10


class Progress:
    def __init__(self, losses: Sequence[float], total: int):
        """`losses` are those of the steps so far."""
        done = len(losses)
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
        self._losses = list(losses)
        self._plot: Any = None

    def __enter__(self) -> Self:
        if console.is_jupyter:  # Before the bar, whose widget would swallow a new output.
            from IPython.display import display

            self._plot = display("", display_id=True)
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
            self._losses.append(loss)
            if console.is_jupyter and (step == self._total or time.monotonic() > self._logged + 1):
                self._draw()
        elif step == self._total or time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            say(line)

    def _draw(self) -> None:
        from IPython.display import SVG

        self._logged = time.monotonic()
        self._plot.update(SVG(loss_plot(self._losses)))
