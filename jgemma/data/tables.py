"""Tables as people save them. Each reader gives where a row is, and the row."""

import csv
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jgemma.data.shapes import TELLING_COLUMNS
from jgemma.errors import JGemmaError, extra

Rows = Iterator[tuple[str, dict[str, Any]]]

_TITLE_LINES = 20


def delimited(lines: Iterator[str], name: str, usual: str, largest_cell: int) -> Rows:
    """The separator is the one that makes the header's names known ones."""
    csv.field_size_limit(max(largest_cell, csv.field_size_limit()))
    top = list(itertools.islice(lines, _TITLE_LINES))
    mark = max(usual + ",;\t", key=lambda x: _header(list(csv.reader(top, delimiter=x)))[1])
    reader = csv.reader(itertools.chain(top, lines), delimiter=mark, strict=True)

    def records() -> Iterator[tuple[str, list[str]]]:
        line = 1
        try:
            for cells in reader:
                yield f"{name}, line {line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise JGemmaError(f"{name}, line {line}: The quoting is broken ({error}).") from None

    return _under_a_header(records())


def workbook(path: Path) -> Rows:
    with extra("tables"):
        import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise JGemmaError(f"{path} is not an Excel workbook: {error}.") from None
    try:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state too few rows.
        sheets = [x for x in book.worksheets if any(map(any, x.iter_rows(values_only=True)))]
        if len(sheets) > 1:
            titles = ", ".join(sheet.title for sheet in sheets)
            raise JGemmaError(f"{path} has several sheets ({titles}). Save the data's on its own.")
        yield from _under_a_header(
            (f"{path}, row {number}", ["" if cell is None else str(cell) for cell in cells])
            for sheet in sheets
            for number, cells in enumerate(sheet.iter_rows(values_only=True), 1)
        )
    finally:
        book.close()


def parquet(path: Path) -> Rows:
    with extra("tables"):
        import pyarrow
        import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise JGemmaError(f"{path} is not a whole Parquet file: {error}") from None


def _header(top: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Its index, and how many of its names are known. A title above it fills one cell at most."""
    for index, cells in enumerate(top):
        names = [cell.strip().lower() for cell in cells if cell.strip()]
        if (known := len(TELLING_COLUMNS.intersection(names))) or len(names) > 1:
            return index, known
    return 0, 0


def _under_a_header(records: Iterable[tuple[str, list[str]]]) -> Rows:
    filled = ((place, cells) for place, cells in records if any(map(str.strip, cells)))
    if not (top := list(itertools.islice(filled, _TITLE_LINES))):
        return
    index, _ = _header([cells for _, cells in top])
    place, header = top[index]
    names = [name.strip() for name in header]
    for name in (x for x in names if x and names.count(x) > 1):
        raise JGemmaError(f"{place}: Two columns are named `{name}`.")
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    for place, cells in itertools.chain(top[index + 1 :], filled):
        if any(map(str.strip, cells[len(names) :])):
            raise JGemmaError(
                f"{place}: The row has {len(cells)} cells, and the header {len(names)}. "
                "Put quotes around a cell that holds the separator."
            )
        yield place, dict(zip(names, [*cells, *[""] * len(names)], strict=False))
