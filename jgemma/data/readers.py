"""Rows from whatever a user gives: files, a hub data set, a table or a sequence."""

import dataclasses
import functools
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jgemma.data.files import READERS, Row, files_at, kind_of, without_nulls
from jgemma.errors import JGemmaError, extra

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95})/\w[\w.-]{0,95}(:.+)?")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place in front of any error about the row there."""
    try:
        yield
    except JGemmaError as error:
        raise JGemmaError(f"{place}: {error}") from None
    except RecursionError:
        raise JGemmaError(f"{place}: The row is nested too deeply.") from None


@dataclasses.dataclass(frozen=True)
class View:
    """Other data, changed as it is read. Its rows keep their places there."""

    data: Any

    def rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return (row.value for row in self.rows())


@dataclasses.dataclass(frozen=True)
class Placed(View):
    """Some of its rows, which have been read."""

    read: Iterable[Row]

    def rows(self) -> Iterator[Row]:
        return iter(self.read)


@dataclasses.dataclass(frozen=True)
class Subset(View):
    chosen: Iterable[bool]

    def rows(self) -> Iterator[Row]:
        return itertools.compress(read_rows(self.data), self.chosen)


def _path_of(data: Data) -> Path | None:
    if isinstance(data, View):
        return _path_of(data.data)
    return (
        Path(data).expanduser()
        if isinstance(data, str | os.PathLike) and not _is_on_hub(data)
        else None
    )


def home_of(data: Data) -> Path:
    """The folder from which the data's own paths begin."""
    path = _path_of(data) or Path()
    return path if path.is_dir() else path.parent


def files_of(data: Data) -> list[Path]:
    return files_at(path) if (path := _path_of(data)) else []


def _is_on_hub(name: Any) -> bool:
    """OWNER/NAME, unless it may be a mistyped path: with a file's suffix, or into a folder."""
    found = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    return found is not None and kind_of(Path(name)) not in READERS and not Path(found[1]).exists()


@functools.lru_cache(maxsize=4)
def _from_hub(name: str) -> Any:
    with extra("datasets"):
        import datasets

    repo, *rest = name.split(":", 2)
    try:
        return datasets.load_dataset(repo, *rest[:-1], split=rest[-1] if rest else "train")
    except Exception as error:  # Its errors come from many libraries.
        raise JGemmaError(
            f"{repo} is no file or folder here, and the Hub did not give it: {error}\n"
            "A data set is OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT."
        ) from error


def read_rows(data: Data) -> Iterator[Row]:
    if isinstance(data, View):
        yield from data.rows()
    elif _is_on_hub(data):
        yield from read_rows(_from_hub(str(data)))
    elif isinstance(data, str | os.PathLike):
        for path in files_at(Path(data).expanduser()):
            try:
                yield from READERS[kind_of(path)](path)
            except (OSError, EOFError, zlib.error) as error:
                cause = getattr(error, "strerror", None) or error
                raise JGemmaError(f"Cannot read {path}: {cause}.") from None
    elif hasattr(data, "to_dict") and hasattr(data, "iloc"):  # A DataFrame.
        for number, value in enumerate(data.to_dict("records"), 1):
            yield Row(f"Row {number}", without_nulls(value))
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise JGemmaError(
            f"Data should be a file, a folder or a sequence of dicts, not a {type(data).__name__}. "
            'For a DatasetDict, pass one split, such as data["train"].'
        )
    else:
        is_table = hasattr(data, "column_names")
        for number, value in enumerate(data, 1):
            yield Row(f"Row {number}", without_nulls(value) if is_table else value)
