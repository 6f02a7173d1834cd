"""The training loop. The host stays one step ahead of the device, so the device never waits."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jgemma import hosts
from jgemma.console import say
from jgemma.errors import JGemmaError
from jgemma.train.progress import Progress
from jgemma.train.run import Run
from jgemma.train.schedule import Schedule
from jgemma.train.tuner import Tuner


def train(tuner: Tuner, batches: Any, schedule: Schedule, run: Run) -> None:
    """Go on from the run's last checkpoint to the end."""
    done = run.last_step
    clock = time.perf_counter()

    def record(number: int, tokens: int, metrics: Any) -> None:
        nonlocal clock
        loss, scored, grad_norm = map(float, jax.device_get(metrics))
        if not math.isfinite(loss + grad_norm):
            raise JGemmaError(
                f"At step {number} the loss is {loss:.4g} and the gradient's norm {grad_norm:.4g}, "
                f"so training stopped. {run.describe_saved()} Try a lower learning_rate."
            )
        seconds, clock = time.perf_counter() - clock, time.perf_counter()
        run.log(
            step=number,
            loss=loss,
            learning_rate=schedule.learning_rate(number),
            grad_norm=grad_norm,
            tokens=tokens,
            scored_tokens=int(scored),
            seconds=round(seconds, 4),
        )
        progress.update(number, loss, tokens, seconds)

    with Progress(done, schedule.steps) as progress, _held_signals() as signals:
        running = None
        for number in range(done + 1, schedule.steps + 1):
            batch = batches[number - 1]
            metrics = tuner.step(batch, schedule.learning_rate(number))
            if running:
                record(*running)
            running = number, int(np.count_nonzero(batch.segments)), metrics
            stopping = any(hosts.everyones(bool(signals)))
            if stopping or number % run.save_every == 0 or number == schedule.steps:
                record(*running)
                running = None
                last = stopping or number == schedule.steps
                run.save(number, tuner.trainable, tuner.state, wait=last)
            if stopping:
                say(f"Stopped. {run.describe_saved()} The same command goes on from there.")
                signals[:] = signals or [signal.SIGINT]  # It came to another host.
                break


@contextlib.contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Hold back one Ctrl-C or SIGTERM until the block ends. A second one acts at once."""
    held: list[int] = []
    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()
    before = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def hold(number: int, frame: Any) -> None:
        held.append(number)
        restore()

    for number in numbers:
        signal.signal(number, hold)
    try:
        yield held
    finally:
        restore()
    for caught in held:
        signal.raise_signal(caught)
