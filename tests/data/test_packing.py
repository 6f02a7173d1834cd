import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jgemma.data import batches, pack, prepare
from jgemma.errors import JGemmaError


def examples_of(lengths):
    """Example i is the token i, repeated."""
    rows = [{"tokens": [i] * length} for i, length in enumerate(lengths)]
    return prepare(rows, None, max_length=max(lengths))


def as_lists(rows):
    return [[field.tolist() for field in row[:4]] for row in rows]


def test_labels_stay_inside_documents_and_keep_a_real_token_equal_to_padding():
    rows = [{"tokens": [5, 6, 7, 0], "scored": [0, 0, 1, 1]}, {"tokens": [8, 9]}]
    (row,) = pack(prepare(rows, None, max_length=8), length=8, seed=None)
    assert row.tokens.tolist() == [5, 6, 7, 0, 8, 9, 0, 0]
    assert row.positions.tolist() == [0, 1, 2, 3, 0, 1, 0, 0]
    assert row.segments.tolist() == [1, 1, 1, 1, 2, 2, 0, 0]
    assert row.labels.tolist() == [-1, 7, 0, -1, 9, -1, -1, -1]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 16), min_size=1, max_size=30))
def test_each_epoch_holds_each_example_once(lengths):
    examples = examples_of(lengths)
    count = len(pack(examples, length=16))
    rows = pack(examples, length=16, epochs=2)
    assert len(rows) == 2 * count
    for epoch in (range(count), range(count, 2 * count)):
        real = np.concatenate([rows[i].tokens[rows[i].segments > 0] for i in epoch])
        assert np.bincount(real).tolist() == lengths


def test_order_depends_on_the_seed_and_not_on_later_epochs():
    examples = examples_of([2, 3, 4, 5] * 8)
    short, long = (as_lists(pack(examples, length=8, epochs=epochs)) for epochs in (2, 3))
    assert long[: len(short)] == short
    assert short[: len(short) // 2] != short[len(short) // 2 :]
    assert as_lists(pack(examples, length=8, epochs=2, seed=1)) != short
    assert as_lists(pack(examples, length=8, epochs=3)[17:]) == long[17:]


def test_packing_is_tight():
    examples = examples_of(np.random.default_rng(0).integers(2, 100, 500).tolist())
    assert len(examples.tokens) / (256 * len(pack(examples, length=256))) > 0.98


def test_the_last_batch_is_filled_with_empty_rows():
    first, last = batches(pack(examples_of([4] * 5), length=4), 3)
    assert all(
        field.shape == (3, 4) and field.dtype == np.int32 for field in (*first[:4], *last[:4])
    )
    assert last.segments.any(axis=1).tolist() == [True, True, False]
    assert (last.labels[2] == -1).all()


def test_an_example_longer_than_a_row_is_refused():
    with pytest.raises(JGemmaError, match="9 tokens"):
        pack(examples_of([9]), length=8)
