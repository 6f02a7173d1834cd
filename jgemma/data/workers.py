"""Blocks of rows turned into examples on every core.

A helper process does the work. It holds no JAX, so it can fork, and its workers share one copy of
the tokenizer.
"""

import datetime
import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

from jgemma.config.vision import Vision
from jgemma.data.examples import Examples
from jgemma.data.readers import Data, Placed, Row, located, read_rows
from jgemma.errors import JGemmaError
from jgemma.pools import cores, in_order
from jgemma.text import Tokenizer

Maker = Callable[[Data, Any, datetime.date], Examples]
"""From some rows, a tokenizer and a date to examples, of which there may be none."""
_BLOCK_BYTES = 2**19
_KILLED = "A process that tokenises the data was killed, perhaps for memory."


class Job(NamedTuple):
    data: Data
    make: Maker
    date: datetime.date
    tokenizer: Path | None
    vision: Vision | None


_job: Any = None  # These two are the helper's, and its workers inherit them.
_tokenizer: Any = None


def blocks(job: Job, first: int, step: int) -> Generator[Examples | JGemmaError, None, None]:
    """Every `step`th block from the `first`. An error is given in place of a block, and is last."""
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}
    paths = filter(None, [str(Path(__file__).parents[2]), *sys.path])
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._serve()"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # In a session of its own, Ctrl-C does not reach it. It ends when its pipe is closed.
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as helper:
        assert helper.stdin and helper.stdout
        with helper.stdin:
            pickle.dump((job, first, step), helper.stdin)
        try:
            while (block := pickle.load(helper.stdout)) is not None:
                yield block
        except (EOFError, pickle.UnpicklingError):
            yield JGemmaError(_KILLED)


def _serve() -> None:
    global _job, _tokenizer
    _job, first, step = pickle.load(sys.stdin.buffer)
    _tokenizer = _job.tokenizer and Tokenizer.from_folder(_job.tokenizer)
    if _job.vision:
        _tokenizer.see(_job.vision)
    try:
        for block in _results(itertools.islice(_cut(_job.data), first, None, step)):
            pickle.dump(block, sys.stdout.buffer)
            sys.stdout.flush()
    except BrokenPipeError:
        os.killpg(0, 9)


def _results(work: Iterator[list[bytes]]) -> Iterator[Any]:
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("fork")) as pool:
        try:
            yield from in_order(pool, _examples, work, ahead=2 * cores())
        except (JGemmaError, BrokenProcessPool) as error:
            yield error if isinstance(error, JGemmaError) else JGemmaError(_KILLED)
    yield None


def _cut(data: Data) -> Iterator[list[bytes]]:
    rows: list[bytes] = []
    size = 0
    for row in read_rows(data):
        if size >= _BLOCK_BYTES:
            yield rows
            rows, size = [], 0
        with located(row.place):
            rows.append(pickle.dumps(tuple(row)))
        size += len(rows[-1])
    yield rows


def _examples(rows: list[bytes]) -> Examples:
    placed = Placed(_job.data, [Row(*pickle.loads(row)) for row in rows])
    return _job.make(placed, _tokenizer, _job.date)
