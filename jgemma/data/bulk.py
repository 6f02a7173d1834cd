"""Large files, prepared on every core and kept on disk for the next run.

A helper process does the work. It holds no JAX, so it can fork, and its workers share one copy of
the tokenizer. The result is mapped into memory, so only the rows that are used are ever read.
"""

import datetime
import hashlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from jgemma import text
from jgemma.console import console
from jgemma.data.examples import Examples, has_images, require_some, stream_examples
from jgemma.data.readers import Data, Placed, Row, files_of, located, read_rows
from jgemma.data.summary import Summary
from jgemma.errors import JGemmaError
from jgemma.folders import cache_folder, prune, source_digest

LEAST_BYTES = 4 * 2**20
CACHE_BYTES = 20 * 2**30
_BLOCK_BYTES = 2**19
_PARTS = {"tokens": np.int32, "scored": np.bool_, "offsets": np.int64}
_tokenizer: Any = None  # Of the helper, whose workers inherit it.


class _Job(NamedTuple):
    data: Data
    tokenizer: Path | None
    max_length: int
    date: datetime.date


def prepare(
    data: Data, tokenizer: text.Tokenizer | None, max_length: int, date: datetime.date
) -> Examples | None:
    """None if the data is small, is not in files or has images."""
    files, folder = files_of(data), tokenizer.folder if tokenizer else None
    large = sum(path.stat().st_size for path in files) >= LEAST_BYTES
    if not large or (tokenizer and not folder) or not hasattr(os, "fork"):
        return None
    job = _Job(data, folder, max_length, date)
    home = cache_folder("data") / _key(job, files)
    try:
        home.parent.mkdir(exist_ok=True)
        with filelock.FileLock(home.parent / ".lock"):
            if not home.exists() and not _run_helper(job, home):
                return None
            os.utime(home)
            prune(home.parent, CACHE_BYTES)
            parts = (
                np.memmap(home / name, kind, "r").view(np.ndarray) for name, kind in _PARTS.items()
            )
            summary, known = pickle.loads((home / "summary").read_bytes())
            examples = Examples(*parts, summary)  # type: ignore[call-arg, arg-type]
    except OSError as error:
        raise JGemmaError(
            f"Cannot keep the tokens in {home.parent}: {error}. Set XDG_CACHE_HOME."
        ) from error
    vars(examples).update(known)
    return examples


def _key(job: _Job, files: list[Path]) -> str:
    paths = [job.tokenizer / name for name in text.FILES] if job.tokenizer else []
    vocabulary = b"".join(path.read_bytes() for path in paths if path.exists())
    stats = [
        (str(x.resolve()), (at := x.stat()).st_size, at.st_mtime_ns, at.st_ctime_ns) for x in files
    ]
    date = job.date if b"strftime_now" in vocabulary else None
    choices = pickle.dumps((job.data, job.max_length, date, stats))
    return hashlib.sha256(choices + vocabulary + source_digest()).hexdigest()


def _run_helper(job: _Job, home: Path) -> bool:
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[2]), *sys.path])
    )
    command, news = [sys.executable, "-P", "-m", __name__], None
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=home.parent) as scratch,
        subprocess.Popen(command, env=environment, **pipes) as helper,
        console.status("Tokenising") as status,
    ):
        assert helper.stdin and helper.stdout
        with helper.stdin:
            pickle.dump((job, Path(scratch, "new")), helper.stdin)
        while helper.stdout.peek(1):  # type: ignore[attr-defined]
            if isinstance(news := pickle.load(helper.stdout), str):
                status.update(news)
        if isinstance(news, Exception):
            raise news
        if not isinstance(news, bool):
            raise JGemmaError("The process that tokenises the data was killed, perhaps for memory.")
        if news:
            Path(scratch, "new").rename(home)
    return news


def _help(job: _Job, folder: Path) -> Iterator[str | bool]:
    """Progress, and at last whether there is a result."""
    global _tokenizer
    _tokenizer = job.tokenizer and text.Tokenizer.from_folder(job.tokenizer)
    summary = Summary(job.max_length)
    folder.mkdir()
    (folder / "offsets").write_bytes(np.int64(0).tobytes())
    for block in _prepared_blocks(job):
        if block is None:
            yield False
            return
        (tokens, scored, lengths), counts = block
        for name, values in zip(
            _PARTS, (tokens, scored, summary.tokens + lengths.cumsum()), strict=True
        ):
            with (folder / name).open("ab") as file:
                file.write(values.data)
        summary.add(counts)
        yield f"Tokenising: {summary.rows:,} rows and {summary.tokens:,} tokens so far"
    require_some(summary)
    whole = Examples(*(np.memmap(folder / x, kind, "r") for x, kind in _PARTS.items()), summary)  # type: ignore[call-arg, arg-type]
    known = {"fingerprint": whole.fingerprint, "largest_id": whole.largest_id}
    (folder / "summary").write_bytes(pickle.dumps((summary, known)))
    yield True


def _prepared_blocks(job: _Job) -> Iterator[Any]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    pending: deque[Any] = deque()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as workers:
        for rows in _blocks(job.data):
            pending.append(workers.submit(_prepare_block, rows, job.max_length, job.date))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def _blocks(data: Data) -> Iterator[list[bytes]]:
    rows, size = [], 0
    for row in read_rows(data):
        with located(row.place):
            rows.append(pickle.dumps(tuple(row)))
        if (size := size + len(rows[-1])) >= _BLOCK_BYTES:
            yield rows
            rows, size = [], 0
    yield rows


def _prepare_block(rows: list[bytes], max_length: int, date: datetime.date) -> Any:
    summary, placed = Summary(max_length), Placed([Row(*pickle.loads(row)) for row in rows])
    if any(b"image" in row for row in rows) and has_images(placed):
        return None
    found = list(stream_examples(placed, _tokenizer, summary, date, whole=False))
    tokens = np.concatenate([np.zeros(0, np.int32), *(x.tokens for x in found)])
    scored = np.concatenate([np.zeros(0, bool), *(x.scored for x in found)])
    return (tokens, scored, np.array([len(x.tokens) for x in found], np.int64)), summary


def _main() -> None:
    def tell(news: Any) -> None:
        pickle.dump(news, sys.stdout.buffer)
        sys.stdout.flush()

    try:
        for news in _help(*pickle.load(sys.stdin.buffer)):
            tell(news)
    except (JGemmaError, OSError) as error:
        tell(error)


if __name__ == "__main__":
    from jgemma.data import bulk

    bulk._main()
