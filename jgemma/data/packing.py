"""Examples to fixed-length rows and batches, as grain data sets with random access."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jgemma.data.examples import Example, Examples
from jgemma.errors import JGemmaError

if TYPE_CHECKING:
    import grain


class Batch(NamedTuple):
    """int32 arrays of `[batch, length]`, or of `[length]` for one row."""

    tokens: np.ndarray
    positions: np.ndarray  # From 0 in each document.
    segments: np.ndarray  # 1, 2, ... for the documents of a row, and 0 for padding.
    labels: np.ndarray  # The next token, if it is scored and in the same document, or -1.
    embeddings: Any = None  # `[batch, length, hidden]`, for data with images.
    images: Any = None  # In their place, if the tower is trained too.
    values: Any = None  # A number for each token, if the method needs one.
    seeds: Any = None  # One for each row, if there is dropout.


def pack(
    examples: Examples, *, length: int, epochs: int = 1, seed: int | None = 0
) -> "grain.MapDataset[Batch]":
    """Rows for `epochs` epochs, shuffled unless `seed` is None.

    Every epoch has the same number of rows, and none depends on how many epochs follow it.
    """
    import grain

    if examples.longest > length:
        raise JGemmaError(f"An example of {examples.longest} tokens cannot fit a row of {length}.")
    if epochs < 1:
        raise JGemmaError(f"epochs must be at least 1, not {epochs}.")
    return grain.MapDataset.source(_Rows(examples, length, epochs, seed))


def drawn(size: int, count: int, seed: int) -> np.ndarray:
    """`count` indices below `size`, from as many shuffled epochs as that takes."""
    epochs = (np.random.default_rng([seed, epoch]) for epoch in range(-(-count // size)))
    return np.concatenate([random.permutation(size) for random in epochs])[:count]


def in_order(
    examples: Examples, order: np.ndarray, *, together: int, length: int
) -> "grain.MapDataset[Batch]":
    """Rows that each hold the next `together` examples of `order`."""
    import grain

    starts = grain.MapDataset.range(0, len(order), together)
    return starts.map(lambda at: _row(examples, order[at : at + together], length))


def batches(
    rows: "grain.MapDataset[Batch]", batch_size: int, only: Collection[int] | None = None
) -> "grain.MapDataset[Batch]":
    """Batches of one shape: the last is filled up with empty rows.

    With `only`, just those rows of each batch are made, and the others are empty.
    """
    import grain

    if batch_size < 1:
        raise JGemmaError(f"batch_size must be at least 1, not {batch_size}.")
    blank = _empty(len(rows[0].tokens), rows[0].values)
    places = range(batch_size) if only is None else only

    def batch(start: int) -> Batch:
        made = {at: rows[start + at] for at in places if start + at < len(rows)}
        fields = zip(*(made.get(at, blank) for at in range(batch_size)), strict=True)
        return Batch._make(None if field[0] is None else np.stack(field) for field in fields)

    return grain.MapDataset.range(0, len(rows), batch_size).map(batch)


def _empty(length: int, values: np.ndarray | None) -> Batch:
    """A row of padding, with values of that array's type."""
    row = Batch(*(np.full(length, fill, np.int32) for fill in (0, 0, 0, -1)))
    return row if values is None else row._replace(values=np.zeros(length, values.dtype))


class _Rows:
    """One layout of slots serves every epoch, so the length is known without packing each.

    An epoch shuffles the rows, and which of the examples of one length takes which slot.
    grain's own packers only iterate, and give each epoch another number of rows.
    """

    def __init__(self, examples: Examples, length: int, epochs: int, seed: int | None):
        self._examples, self._length, self._epochs, self._seed = examples, length, epochs, seed
        row_of_slot = _best_fit(np.sort(examples.lengths)[::-1].tolist(), length)
        self._slots = np.argsort(row_of_slot, kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(row_of_slot))])
        self._rows = len(self._starts) - 1
        self._plan = lru_cache(maxsize=4)(self._plan_epoch)

    def __len__(self) -> int:
        return self._rows * self._epochs

    def __repr__(self) -> str:
        # grain checks this when it restores an iterator.
        return f"Rows({self._examples.fingerprint}, {self._length}, {self._rows}, {self._seed})"

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows, and the example in each slot."""
        order, ties = np.arange(self._rows), np.arange(len(self._examples))
        if self._seed is not None:
            random = np.random.default_rng([self._seed % 2**64, epoch])
            order, ties = random.permutation(order), random.permutation(ties)
        return order, np.lexsort((ties, -self._examples.lengths))[self._slots]

    def __getitem__(self, index: int) -> Batch:
        epoch, index = divmod(index, self._rows)
        order, members = self._plan(epoch)
        first, last = self._starts[order[index] : order[index] + 2]
        return _row(self._examples, members[first:last], self._length)


def _row(examples: Examples, members: np.ndarray, length: int) -> Batch:
    row, start = _empty(length, examples.values), 0
    documents = ((x, *y) for x in members for y in _documents(examples, x))
    for segment, (member, (tokens, scored), position) in enumerate(documents, 1):
        end = start + len(tokens)
        row.tokens[start:end] = tokens
        row.positions[start:end] = np.arange(position, position + len(tokens))
        row.segments[start:end] = segment
        row.labels[start : end - 1] = np.where(scored[1:], tokens[1:], -1)
        if examples.values is not None:
            row.values[start:end] = examples.values[member]
        start = end
    return row


def _documents(examples: Examples, member: int) -> list[tuple[Example, int]]:
    """Each with its first position."""
    whole = examples[member]
    if examples.splits is None:
        return [(whole, 0)]
    cut, shared = examples.splits[member]
    return [
        (Example(*(x[:cut] for x in whole)), 0),
        (Example(*(x[cut:] for x in whole)), shared),
    ]


def _best_fit(lengths: list[int], capacity: int) -> np.ndarray:
    """The row for each length: the fullest one that still has room."""
    rooms: list[int] = []  # The distinct amounts of free room, in order.
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    chosen, opened = [], 0
    for length in lengths:
        index = bisect_left(rooms, length)
        if index == len(rooms):
            row, room, opened = opened, capacity, opened + 1
        else:
            room = rooms[index]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[index]
        if not rows_with[room - length]:
            insort(rooms, room - length)
        rows_with[room - length].append(row)
        chosen.append(row)
    return np.array(chosen)
