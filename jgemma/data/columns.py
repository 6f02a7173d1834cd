"""Giving a data set's columns the names that jgemma knows."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jgemma.data.readers import Data, Row, View, located, read_rows
from jgemma.data.shapes import Columns
from jgemma.errors import JGemmaError

ColumnNames = str | Mapping[str, str]


def renamed(data: Data, columns: ColumnNames | None) -> Data:
    """`columns` is such as "prompt=Title+Body,completion=Reply", or the same as a dict."""
    data = list(data) if isinstance(data, Iterator) else data
    if not columns:
        return data
    try:
        pairs = (
            [x.split("=") for x in columns.split(",")]
            if isinstance(columns, str)
            else columns.items()
        )
        return _Renamed(data, {new.strip().lower(): old for new, old in pairs})
    except (AttributeError, ValueError):
        raise JGemmaError(
            f"columns must be such as prompt=Question,completion=Answer; not {columns!r}."
        ) from None


@dataclasses.dataclass(frozen=True)
class _Renamed(View):
    sources: dict[str, str]

    def rows(self) -> Iterator[Row]:
        for place, row in read_rows(self.data):
            with located(place):
                value = self._renamed(row) if isinstance(row, Mapping) else row
            yield Row(place, value)

    def _renamed(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        present, columns, made = {str(key).strip().lower() for key in row}, Columns(row), {}
        for new, old in self.sources.items():
            names = [
                x.strip().lower()
                for x in ([old] if str(old).lower() in present else str(old).split("+"))
            ]
            for name in (x for x in names if x not in present):
                raise JGemmaError(
                    f"The row has no column `{name}`; it has {', '.join(sorted(present))}."
                )
            joined = len(names) > 1
            made[new] = (
                "\n\n".join(filter(str.strip, map(columns.text, names)))
                if joined
                else columns.take(*names)
            )
        # A column whose name was taken stays, so that the summary says that it was not used.
        return {
            f"{name} (the original)" if name in made else name: x
            for name, x in columns.left.items()
        } | made
