"""Rows from files, each with the place that an error should name."""

import gzip
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from jgemma.data import tables
from jgemma.errors import JGemmaError

_BLOCK = 1 << 20  # Characters read at a time.
_LARGEST_ROW = 1 << 26
_LONG_LINE = 1 << 20  # Past this much of one, a block may end inside it.
_LONGEST_LITERAL = 16
_TOO_LONG = f"The row is over {_LARGEST_ROW:,} characters long."


class Row(NamedTuple):
    place: str
    value: Any


def kind_of(path: Path) -> str:
    """The suffix, or for gzipped text the one before it."""
    inner = Path(path.name.lower().removesuffix(".gz")).suffix
    return path.suffix.lower() if inner in (".parquet", ".xlsx") else inner


def files_at(path: Path) -> list[Path]:
    kinds = ", ".join(READERS)
    if path.is_dir():
        files = sorted(
            file
            for file in path.rglob("*")
            if kind_of(file) in READERS
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
        if not files:
            raise JGemmaError(f"{path} holds no data files ({kinds}).")
        return files
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a very long name.)
        raise JGemmaError(f"There is no file or folder named {path}.")
    if kind_of(path) not in READERS:
        raise JGemmaError(f"Cannot read {path}: a data file's name must end in one of {kinds}.")
    return [path]


def without_nulls(value: Any) -> Any:
    """An Arrow table gives each object every other row's keys, as nulls."""
    if isinstance(value, np.ndarray):  # How a DataFrame holds Parquet's lists.
        value = value.tolist()
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(without_nulls, value))
    return value


def _open(path: Path) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _read_lines(file: TextIO, size: int, line: int, most: int = _LARGEST_ROW) -> str:
    """`size` characters, and up to `most` more to end a line. `line` is the number of the first."""
    text = file.read(size) + file.readline(most)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise JGemmaError(
            f"{file.name}, line {line}: The file is not UTF-8 text. Save it as UTF-8."
        ) from None
    return text


def read_text(path: Path) -> Iterator[Row]:
    """A document for each block, which bounds the tokenizer's memory."""
    line = 1
    with _open(path) as file:
        while text := _read_lines(file, _BLOCK, line, _LONG_LINE):
            yield Row(f"{path}, line {line}", {"text": text})
            line += text.count("\n")


def read_table(path: Path) -> Iterator[Row]:
    def lines(file: TextIO) -> Iterator[str]:
        line = 1
        while text := _read_lines(file, _BLOCK, line):
            if len(text) - text.rfind("\n") > _LARGEST_ROW:
                place = line + text.count("\n")
                raise JGemmaError(f"{path}, line {place}: {_TOO_LONG}")
            yield from io.StringIO(text)
            line += text.count("\n")

    with _open(path) as file:
        usual = "\t" if kind_of(path) == ".tsv" else ","
        yield from map(Row._make, tables.delimited(lines(file), str(path), usual, _LARGEST_ROW))


def read_json(path: Path) -> Iterator[Row]:
    """Objects, one after another or in lists. People give either form either suffix."""
    with _open(path) as file:
        stream = _JsonStream(file)
        while start := stream.peek():
            if start != "[":
                yield stream.value()
                continue
            stream.skip()
            while stream.peek() not in ("]", ""):
                yield stream.value()
                if stream.peek() == ",":
                    stream.skip()
                elif stream.peek() not in ("]", ""):
                    raise JGemmaError(f"{stream.place()}: A comma is missing before this row.")
            if not stream.peek():
                raise JGemmaError(f"{stream.place()}: The file ends before the list's closing ].")
            stream.skip()


class _JsonStream:
    """Parses one value at a time, so that memory stays small and each value's line is known."""

    _decode = json.JSONDecoder().raw_decode
    _content = re.compile(r"[^\s\ufeff]")  # Joining files leaves byte-order marks between them.

    def __init__(self, file: TextIO):
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1
        self._earlier = 0  # Rows that began on this line.

    def place(self) -> str:
        within = f", row {self._earlier + 1}" if self._earlier else ""
        return f"{self._file.name}, line {self._line}{within}"

    def peek(self) -> str:
        """Move to the next character that is not blank. At the end it is empty."""
        while not (found := self._content.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Row:
        place = self.place()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                explained = self._explain(error)
                near_end = len(self._text) - error.pos < _LONGEST_LITERAL
                unfinished = near_end or error.msg.startswith("Unterminated string")
                if not (unfinished and self._read_more()):
                    raise JGemmaError(f"{place}: {explained}") from None
            except (ValueError, RecursionError):
                raise JGemmaError(
                    f"{place}: The row is nested too deeply, or holds a huge number."
                ) from None
            else:
                self._earlier += 1
                self._move(end)
                return Row(place, value)

    def _explain(self, error: json.JSONDecodeError) -> str:
        if not self._content.search(error.doc, error.pos):
            return "The file ends in the middle of this row."
        line = self._line + self._text.count("\n", self._at, error.pos)
        cause = error.msg.removesuffix(" at")
        there = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return f"The row is not valid JSON ({cause} at line {line}, where it reads {there!r})."

    def _move(self, to: int) -> None:
        if lines := self._text.count("\n", self._at, to):
            self._line, self._earlier = self._line + lines, 0
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > _LARGEST_ROW:
            raise JGemmaError(f"{self.place()}: {_TOO_LONG}")
        line = self._line + rest.count("\n")
        more = _read_lines(self._file, max(_BLOCK, len(rest)), line, _LONG_LINE)
        self._text, self._at = rest + more, 0
        return bool(more)


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".txt": read_text,
    ".csv": read_table,
    ".tsv": read_table,
    ".xlsx": lambda path: map(Row._make, tables.workbook(path)),
    ".parquet": lambda path: (Row(at, without_nulls(row)) for at, row in tables.parquet(path)),
}
